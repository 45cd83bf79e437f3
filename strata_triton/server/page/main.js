// Starts the page, and switches between its two views.

import { get } from "./api.js";
import { scrollToEnd, startChat } from "./chat.js";
import { byId, notice } from "./dom.js";
import { watch } from "./monitor.js";
import { showDefaults, startSettings } from "./settings.js";

function showView() {
  const view = location.hash === "#monitor" ? "monitor" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === view ? "page" : null;
    byId(`${name}-view`).hidden = name !== view;
  }
  if (view === "monitor") watch();
  else scrollToEnd(); // a reply may have grown meanwhile
}

addEventListener("hashchange", showView);
document.addEventListener("visibilitychange", watch);
showView();
startSettings();
startChat();

try {
  const properties = await get("props");
  document.title = `${properties.model_alias} · strata_triton`;
  byId("model").textContent = properties.model_alias;
  showDefaults(properties.default_generation_settings.params);
} catch (error) {
  notice("start", error.message);
}
