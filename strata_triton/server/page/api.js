// Requests to the server. Paths are relative, so the page also works below a proxy's prefix.

import { byId } from "./dom.js";
import { keptKey, keepKey } from "./store.js";

let key = keptKey();
let asking = null;

function askForKey() {
  const dialog = byId("key-dialog");
  asking ??= new Promise((resolve) => {
    byId("key-hint").textContent = key ? "That key was refused." : "It is kept until this tab is closed.";
    byId("key").value = "";
    dialog.onclose = () => {
      if (!byId("key").checkValidity()) return dialog.showModal(); // nothing works without it
      keepKey((key = byId("key").value.trim()));
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

async function request(path, options = {}) {
  for (;;) {
    await asking;
    const tried = key;
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null); // a proxy's error is no JSON
      throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
    }
    if (tried === key) await askForKey();
  }
}

export async function get(path) {
  return (await request(path)).json();
}

/** Yield the events of a streamed chat completion. */
export async function* complete(body, signal) {
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const cut = new Error("The connection was lost before the reply had ended.");
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw signal.aborted ? error : cut;
    });
    if (done) throw cut;
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
