// Elements are only ever made here, from tags and text. No string is parsed as HTML, and the policy forbids it.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function smallButton(label, onclick) {
  return element("button", { type: "button", className: "small", onclick }, label);
}

export function copyButton(text) {
  const button = smallButton("Copy", async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(
      () => "Copied",
      () => "Not allowed",
    );
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  button.hidden = !navigator.clipboard; // browsers have none for plain HTTP to another machine
  return button;
}

const notices = new Map();

/** Show a problem at the top of the page, until its topic is given again without a text. */
export function notice(topic, text = "") {
  notices.set(topic, text);
  const shown = [...notices.values()].filter(Boolean).join(" ");
  if (byId("notice").textContent !== shown) byId("notice").textContent = shown;
  byId("notice").hidden = !shown;
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const speed = (number) => (number < 100 ? number.toFixed(1) : count(number));
