// The monitor. It asks the server once a second while it can be seen, and takes speeds from the totals' growth.

import { get } from "./api.js";
import { byId, count, element, notice, speed } from "./dom.js";
import { showExperts } from "./expert_map.js";

const PERIOD = 1000; // milliseconds
const HISTORY = 120; // seconds, as wide as the chart's view box

let previous = null;
let samples = []; // each a time and a decode speed
let isPolling = false;

const percent = (part, whole) =>
  whole ? `${((100 * part) / whole).toFixed(part && part < whole / 10 ? 1 : 0)}%` : "–";
const sizeText = (bytes) => (bytes < 2 ** 30 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

function showFigure(id, text, note) {
  byId(id).textContent = text;
  byId(`${id}-note`).textContent = note;
}

/** Show the speed of one kind of batch since the last poll, over the time that those batches took, and return it. */
function showSpeed(kind, totals) {
  const [tokens, seconds] = [`${kind}_tokens`, `${kind}_seconds`];
  const before = previous?.totals ?? totals;
  const taken = totals[seconds] - before[seconds];
  const now = taken > 0 ? (totals[tokens] - before[tokens]) / taken : 0;
  const mean = totals[seconds]
    ? `${speed(totals[tokens] / totals[seconds])}/s over ${count(totals[tokens])} tokens`
    : "no tokens yet";
  showFigure(kind, now ? `${speed(now)} tok/s` : "idle", mean);
  return now;
}

function showHistory(time, decode) {
  samples = [...samples.filter(([then]) => time - HISTORY <= then && then < time), [time, decode]];
  const peak = Math.max(...samples.map(([, value]) => value));
  const points = samples.map(([then, value]) => `${HISTORY + then - time},${100 - (peak && (100 * value) / peak)}`);
  byId("history").firstElementChild.setAttribute("points", points.join(" "));
  byId("peak").textContent = peak ? `up to ${speed(peak)} tok/s` : "";
}

function showRequests({ requests, running, waiting }) {
  const rows = requests.map((request) => {
    const read = request.state === "reading" ? `${count(request.read_tokens)} of ` : "";
    const cells = [request.route, request.state, read + count(request.prompt_tokens), count(request.reply_tokens)];
    return element("tr", {}, ...[...cells, count(request.seconds)].map((text) => element("td", {}, text)));
  });
  const unlisted = running + waiting - requests.length;
  if (unlisted || !rows.length) {
    const text = unlisted ? `and ${count(unlisted)} more` : "None at the moment";
    rows.push(element("tr", {}, element("td", { colSpan: 5, className: "hint" }, text)));
  }
  byId("requests").replaceChildren(...rows);
  showFigure("running", `${running} running`, `${waiting} waiting`);
}

function show(data) {
  const { totals, kv } = data;
  const decode = showSpeed("decode", totals);
  if (previous) showHistory(data.time, decode);
  showSpeed("prompt", totals);
  showRequests(data);
  showFigure("kv", percent(kv.bytes, kv.limit), `of ${sizeText(kv.limit)}; ${count(kv.tokens)} tokens`);
  showFigure(
    "drafts",
    percent(totals.accepted, totals.drafted),
    `${count(totals.accepted)} of ${count(totals.drafted)}`,
  );
  showFigure("hits", percent(totals.expert_hits, totals.routes), `${sizeText(totals.file_bytes)} from the file`);
  showExperts(data.experts);
  if (!previous) {
    const entries = Object.entries(data.load).flatMap(([topic, text]) => [
      element("dt", {}, topic),
      element("dd", {}, text),
    ]);
    byId("load").replaceChildren(...entries);
  }
  previous = data;
}

/** Poll for as long as the monitor can be seen. */
export async function watch() {
  if (isPolling) return;
  isPolling = true;
  previous = null;
  while (!byId("monitor-view").hidden && !document.hidden) {
    try {
      show(await get("page/monitor"));
      notice("server");
    } catch (error) {
      previous = null; // the server may come back with another model
      notice("server", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, PERIOD));
  }
  isPolling = false;
  notice("server");
}
