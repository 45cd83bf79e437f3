// What the browser keeps. Each conversation is an item of its own, so tabs do not overwrite each other's.

import { notice } from "./dom.js";

const VERSION = 1;
const CHAT = "strata_triton.chat.";
const SETTINGS = "strata_triton.settings";
const KEY = "strata_triton.key";

/** Use the storage, which may be full or switched off. The page then works on without it. */
function attempt(work, otherwise) {
  try {
    return work();
  } catch {
    return otherwise;
  }
}

/** An item that is damaged, or of a later version, is passed over and left as it is. */
function read(name) {
  const item = attempt(() => JSON.parse(localStorage.getItem(name)));
  return item?.version === VERSION ? item : null;
}

function write(name, item) {
  const isKept = attempt(() => localStorage.setItem(name, JSON.stringify({ ...item, version: VERSION })) ?? true);
  const problem = "The browser's storage is full or switched off, so this is not kept. Deleting old chats makes room.";
  notice("storage", isKept ? "" : problem);
}

const isMessage = (message) => ["user", "assistant"].includes(message?.role) && typeof message.content === "string";

export function conversation(id) {
  const item = read(CHAT + id);
  return Array.isArray(item?.messages) && item.messages.length && item.messages.every(isMessage)
    ? { ...item, id }
    : null;
}

/** List the conversations, the latest first. */
export function conversations() {
  const names = attempt(() => Object.keys(localStorage), []).filter((name) => name.startsWith(CHAT));
  const found = names.map((name) => conversation(name.slice(CHAT.length))).filter(Boolean);
  return found.sort((first, second) => second.changed - first.changed);
}

export const newConversation = () => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), messages: [] });
export const keep = ({ id, messages }) => write(CHAT + id, { messages, changed: Date.now() });
export const forget = (id) => attempt(() => localStorage.removeItem(CHAT + id));

export const keptSettings = () => read(SETTINGS)?.values ?? {};
export const keepSettings = (values) => write(SETTINGS, { values });

// The key lasts only as long as the tab: another program may serve this address tomorrow.
export const keptKey = () => attempt(() => sessionStorage.getItem(KEY), null);
export const keepKey = (key) => attempt(() => sessionStorage.setItem(KEY, key));
