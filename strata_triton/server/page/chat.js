// The conversations, and the reply that is under way. That goes on while another conversation is open.

import { complete } from "./api.js";
import { byId, element, smallButton } from "./dom.js";
import { ReplyView, questionView, submitOnEnter } from "./messages.js";
import { requestFields, systemMessages } from "./settings.js";
import * as store from "./store.js";

const TITLE_LENGTH = 80;
const NEAR_THE_END = 60; // pixels; a reader who has scrolled further up is not pulled down

let shown = store.conversations()[0] ?? store.newConversation();
let running = null; // its conversation, its message, its view, its progress, and what aborts it

const titleOf = (conversation) => conversation.messages[0].content.trim().slice(0, TITLE_LENGTH);

function drawList() {
  const items = store.conversations().map((conversation) => {
    const title = titleOf(conversation);
    const current = { ariaCurrent: conversation.id === shown.id, onclick: () => open(conversation) };
    const remove = Object.assign(
      smallButton("✕", () => discard(conversation)),
      { ariaLabel: `Delete: ${title}` },
    );
    return element("li", {}, element("button", { className: "title", dir: "auto", ...current }, title), remove);
  });
  byId("conversations").replaceChildren(...items);
}

function drawMessages() {
  const views = shown.messages.map((message, index) => {
    if (message.role === "user") return questionView(message, (text) => ask(text, index));
    const isLast = index === shown.messages.length - 1;
    const view = new ReplyView(message, isLast ? () => ask(shown.messages[index - 1].content, index - 1) : null);
    const isRunning = message === running?.message;
    if (isRunning) running.view = view;
    view.show(isRunning ? running : null);
    return view.element;
  });
  byId("messages").replaceChildren(...views);
  scrollToEnd();
}

export function scrollToEnd() {
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
}

function open(conversation) {
  shown = conversation.id === running?.conversation.id ? running.conversation : conversation;
  byId("show-list").ariaExpanded = false;
  drawList();
  drawMessages();
  byId("question").focus();
}

function discard(conversation) {
  if (!confirm(`Delete this conversation?\n\n${titleOf(conversation)}`)) return;
  if (conversation.id === running?.conversation.id) {
    running.isDiscarded = true;
    running.abort.abort();
  }
  store.forget(conversation.id);
  open(conversation.id === shown.id ? store.newConversation() : shown);
}

/** Return the messages as the model gets them. A reply that failed before its first word is left out. */
function historyOf(conversation) {
  const said = conversation.messages.filter((message) => message.content || message.reasoning);
  return [
    ...systemMessages(),
    ...said.map(({ role, content, reasoning }) => ({ role, content, reasoning_content: reasoning })),
  ];
}

function drawReply(reply, live) {
  const scroller = byId("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
  reply.view.show(live);
  if (follows) scrollToEnd();
}

async function receive(reply) {
  const { message, conversation, abort } = reply;
  const body = { ...requestFields(), messages: historyOf(conversation), stream: true, return_progress: true };
  let frame = 0;
  try {
    for await (const event of complete(body, abort.signal)) {
      const { delta, finish_reason: ending } = event.choices[0];
      message.content += delta.content ?? "";
      if (delta.reasoning_content) message.reasoning = (message.reasoning ?? "") + delta.reasoning_content;
      if (ending) Object.assign(message, { ending, timings: event.timings });
      reply.progress = event.prompt_progress ?? reply.progress;
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        drawReply(reply, reply);
      });
    }
  } catch (error) {
    if (!abort.signal.aborted) Object.assign(message, { ending: "error", error: error.message });
  }
  cancelAnimationFrame(frame);
}

function showRunning() {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (hadFocus) byId("question").focus();
}

/** Put a question in the place of the messages from `index` on, and get its reply. That stops one under way. */
async function ask(text, index) {
  const conversation = shown;
  running?.abort.abort();
  const message = { role: "assistant", content: "", ending: "stopped" }; // as it is kept if the page closes
  const reply = (running = { conversation, message, abort: new AbortController() });
  conversation.messages.splice(index, Infinity, { role: "user", content: text }, message);
  store.keep(conversation);
  byId("announcement").textContent = "";
  open(conversation);
  showRunning();

  await receive(reply);
  if (running === reply) running = null;
  if (!reply.isDiscarded) store.keep(conversation);
  drawReply(reply, null);
  showRunning();
  byId("announcement").textContent = message.content; // for a screen reader, which could not follow the stream
}

export function startChat() {
  const question = byId("question");
  submitOnEnter(question);
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    if (running || !question.value.trim()) return;
    ask(question.value, shown.messages.length);
    question.value = "";
  };
  byId("stop").onclick = () => running?.abort.abort();
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !document.querySelector("dialog[open]")) running?.abort.abort();
  });
  byId("new-chat").onclick = () => open(store.newConversation());
  byId("show-list").onclick = ({ currentTarget: button }) => {
    location.hash = "chat";
    button.ariaExpanded = button.ariaExpanded !== "true";
  };
  addEventListener("pagehide", () => running && store.keep(running.conversation));
  addEventListener("storage", () => {
    // Another tab has written. Taking its messages keeps the next turn here from overwriting them.
    const kept = store.conversation(shown.id);
    if (kept && shown !== running?.conversation && JSON.stringify(kept.messages) !== JSON.stringify(shown.messages)) {
      shown = kept;
      drawMessages();
    }
    drawList();
  });
  open(shown);
}
