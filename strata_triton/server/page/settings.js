// The system prompt, the sampling and the theme. They hold for all conversations.

import { byId } from "./dom.js";
import { keepSettings, keptSettings } from "./store.js";

const form = byId("settings").querySelector("form");
const numbers = [...form.querySelectorAll("input[type=number]")]; // each is named after its field of a request
let values = keptSettings();

export const systemMessages = () => (values.system?.trim() ? [{ role: "system", content: values.system }] : []);

export function requestFields() {
  const given = numbers.filter(({ name }) => values[name]).map(({ name }) => [name, Number(values[name])]);
  return { ...Object.fromEntries(given), ...(values.thinking && { enable_thinking: values.thinking === "on" }) };
}

/** Show the server's own values in the fields that are empty. To it, -1 stands for none. */
export function showDefaults(defaults) {
  for (const field of numbers) field.placeholder = defaults[field.name] === -1 ? "none" : defaults[field.name];
}

function take(changed) {
  values = changed;
  document.documentElement.dataset.theme = values.theme ?? "";
}

export function startSettings() {
  byId("show-settings").onclick = () => {
    for (const field of form.querySelectorAll("[name]")) field.value = values[field.name] ?? "";
    byId("settings").showModal();
  };
  byId("cancel-settings").onclick = () => byId("settings").close();
  form.onsubmit = () => {
    take(Object.fromEntries(new FormData(form)));
    keepSettings(values);
  };
  addEventListener("storage", () => take(keptSettings()));
  take(values);
}
