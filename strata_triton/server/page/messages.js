// How the user's messages and the model's replies are drawn.

import { copyButton, count, element, smallButton, speed } from "./dom.js";
import { Markdown } from "./markdown.js";

const ENDINGS = { length: "cut off at the length limit", stopped: "stopped" };

/** Have Enter submit a form. On a touch screen it breaks the line, and while composing it picks the characters. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

/** Draw a user's message. `onEdited` gets its new text. */
export function questionView(message, onEdited) {
  const article = element("article", { className: "user", ariaLabel: "You" });
  const edit = smallButton("Edit", showEditor);
  const showText = () =>
    article.replaceChildren(element("div", { className: "text", dir: "auto" }, message.content), edit);

  function cancel() {
    showText();
    edit.focus();
  }

  function showEditor() {
    const field = element("textarea", { value: message.content, ariaLabel: "Edited message", required: true });
    const warning = element("span", { className: "hint" }, "This replaces everything after it.");
    const send = element("button", { className: "primary" }, "Send again");
    const buttons = element("div", { className: "row" }, send, smallButton("Cancel", cancel), warning);
    const form = element("form", {}, field, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      if (field.value.trim()) onEdited(field.value);
    };
    form.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation(); // or it would stop a reply too
      cancel();
    };
    submitOnEnter(field);
    article.replaceChildren(form);
    field.focus();
  }

  showText();
  return article;
}

function figuresOf({ timings, ending }) {
  const parts = [];
  if (timings) {
    const cached = timings.cache_n ? ` and ${count(timings.cache_n)} cached` : "";
    parts.push(`${count(timings.predicted_n)} tokens at ${speed(timings.predicted_per_second)}/s`);
    if (timings.prompt_per_second) {
      parts.push(`prompt: ${count(timings.prompt_n)} at ${speed(timings.prompt_per_second)}/s${cached}`);
    }
    if (timings.draft_n) parts.push(`${count(timings.draft_n_accepted)} of ${count(timings.draft_n)} drafts accepted`);
  }
  return [...parts, ENDINGS[ending]].filter(Boolean).join(" · ");
}

/** Draws a reply, again whenever it has grown. */
export class ReplyView {
  #thinking = element("div", { dir: "auto" });
  #summary = element("summary");
  #details = element("details", {}, this.#summary, this.#thinking);
  #markdown = new Markdown();
  #error = element("p", { className: "error", role: "alert" });
  #bar = element("progress", { ariaLabel: "The prompt's progress" });
  #figures = element("span", { className: "hint figures" });
  #buttons = element("span");

  /** `onRetry` is null unless this is the last reply. */
  constructor(message, onRetry) {
    this.message = message;
    this.#buttons.append(
      copyButton(() => message.content),
      ...(onRetry ? [smallButton("Retry", onRetry)] : []),
    );
    const footer = element("div", { className: "row" }, this.#bar, this.#figures, this.#buttons);
    const parts = [this.#details, this.#markdown.element, this.#error, footer];
    this.element = element("article", { className: "assistant", ariaLabel: "The model", dir: "auto" }, ...parts);
  }

  /** `live` is null once the reply has ended. Until then it has the prompt's `progress`, once there is any. */
  show(live = null) {
    const { content, reasoning = "", error = "" } = this.message;
    this.element.ariaBusy = Boolean(live);
    this.#details.hidden = !reasoning;
    this.#summary.textContent = live && !content ? "Thinking…" : "Thinking";
    if (this.#thinking.textContent !== reasoning) this.#thinking.textContent = reasoning;
    this.#markdown.show(content);
    this.#error.hidden = !error;
    this.#error.textContent = error;
    this.#buttons.hidden = Boolean(live);
    this.#bar.hidden = !live || Boolean(content || reasoning);
    this.#figures.textContent = !live
      ? figuresOf(this.message)
      : this.#bar.hidden
        ? ""
        : this.#showProgress(live.progress);
  }

  #showProgress(progress) {
    if (!progress) return "Waiting for the model";
    this.#bar.value = progress.processed / progress.total;
    return `Reading the prompt: ${count(progress.processed)} of ${count(progress.total)} tokens`;
  }
}
