// The map of layers by experts: a pixel for each, whose hue is its tier and whose strength is its heat.

import { byId, count, element } from "./dom.js";

// Blue, orange and grey stay apart for colour-blind readers too.
const TIERS = {
  vram: { label: "VRAM", colour: [47, 111, 237] },
  peer: { label: "peers", colour: [0, 158, 115] },
  helpers: { label: "a helper", colour: [204, 90, 190] },
  ram: { label: "RAM", colour: [232, 137, 12] },
  file: { label: "the file", colour: [125, 131, 142] },
};
const FAINTEST = 0.16;
const FULL_HEAT = 4; // times the even share
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

const canvas = byId("map");
let map = null; // the server's, with its bytes decoded
let order = []; // for each layer, its experts from left to right
let image = null; // the map in that order, without the mark of the picked expert
let picked = null; // a layer and a column

const bytesOf = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
const tierOf = (cell) => TIERS[map.tier_names[map.tiers[cell]]];
const heatOf = (cell) => (map.heats[cell] / map.even_heat) ** 2;

function orderOf(layer) {
  const experts = Array.from({ length: map.experts }, (_, expert) => expert);
  const heats = map.heats.subarray(layer * map.experts);
  return byId("sorted").checked ? experts.sort((first, second) => heats[second] - heats[first]) : experts;
}

function paint() {
  order = Array.from({ length: map.layers }, (_, layer) => orderOf(layer));
  image = new ImageData(map.experts, map.layers);
  order.forEach((experts, layer) =>
    experts.forEach((expert, column) => {
      const cell = layer * map.experts + expert;
      const strength = FAINTEST + (1 - FAINTEST) * Math.sqrt(Math.min(heatOf(cell) / FULL_HEAT, 1));
      image.data.set([...tierOf(cell).colour, 255 * strength], 4 * (layer * map.experts + column));
    }),
  );
  Object.assign(canvas, { width: map.experts, height: map.layers });
  draw();
}

function draw() {
  const context = canvas.getContext("2d");
  context.putImageData(image, 0, 0);
  if (picked) {
    context.fillStyle = getComputedStyle(canvas).color;
    context.fillRect(picked[1], picked[0], 1, 1);
  }
}

function drawLegend() {
  const totals = map.tier_names.map(() => 0);
  for (const tier of map.tiers) totals[tier] += 1;
  const items = map.tier_names.map((name, tier) => {
    const swatch = element("i");
    swatch.style.background = `rgb(${TIERS[name].colour})`;
    return element("li", {}, swatch, `${count(totals[tier])} in ${TIERS[name].label}`);
  });
  byId("legend").replaceChildren(...items.filter((_, tier) => totals[tier]));
}

function pick(layer, column) {
  if (!map) return;
  const within = (value, size) => Math.min(Math.max(Math.floor(value), 0), size - 1);
  const wanted = [within(layer, map.layers), within(column, map.experts)];
  if (String(wanted) === String(picked)) return;
  picked = wanted;
  const expert = order[picked[0]][picked[1]];
  const cell = picked[0] * map.experts + expert;
  const use = map.heats[cell] ? `used ${heatOf(cell).toFixed(1)} times as often as the average` : "not used yet";
  byId("cell").textContent = `Layer ${picked[0]}, expert ${expert}: in ${tierOf(cell).label}, ${use}.`;
  draw();
}

export function showExperts(experts) {
  byId("experts").hidden = !experts.layers; // a dense model has none
  if (!experts.layers) return;
  map = { ...experts, tiers: bytesOf(experts.tiers), heats: bytesOf(experts.heats) };
  paint();
  drawLegend();
}

byId("sorted").onchange = () => map && paint();
canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) =>
  pick((offsetY / canvas.clientHeight) * canvas.height, (offsetX / canvas.clientWidth) * canvas.width);
canvas.onkeydown = (event) => {
  const move = MOVES[event.key];
  if (!move) return;
  event.preventDefault();
  pick(...(picked ? [picked[0] + move[0], picked[1] + move[1]] : [0, 0]));
};
