// Draws Markdown from markdown-it's tokens. HTML in it stays text, and a picture becomes a link that loads nothing.

import { copyButton, element } from "./dom.js";
import MarkdownIt from "./markdown-it.min.js";

const parser = new MarkdownIt({ html: false, breaks: true });
const TAGS = new Set("p h1 h2 h3 h4 h5 h6 blockquote ul ol li table thead tbody tr th td em strong s".split(" "));

function link(address, ...children) {
  if (!/^(https?:|mailto:)/i.test(address)) return element("span", {}, ...children);
  return element("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

function codeBlock(token) {
  const language = element("span", { className: "hint" }, token.info.trim().split(/\s/)[0]);
  const bar = element(
    "div",
    { className: "row" },
    language,
    copyButton(() => token.content),
  );
  return element(
    "div",
    { className: "code" },
    bar,
    element("pre", { tabIndex: 0 }, element("code", {}, token.content)),
  );
}

function opened(token) {
  if (token.type === "link_open") return link(token.attrGet("href"));
  const made = element(TAGS.has(token.tag) && !token.hidden ? token.tag : "span"); // a tight list hides its paragraphs
  if (token.tag === "ol") made.start = Number(token.attrGet("start") ?? 1);
  const alignment = /center|right/.exec(token.attrGet("style") ?? "");
  if (alignment) made.style.textAlign = alignment[0];
  return made;
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return element("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
      return element("br");
    case "hr":
      return element("hr");
    case "image":
      return link(token.attrGet("src"), `[image: ${token.content || token.attrGet("src")}]`);
    default:
      return token.content;
  }
}

function build(tokens) {
  const path = [document.createDocumentFragment()];
  for (const token of tokens) {
    if (token.nesting < 0) {
      path.pop();
    } else if (token.nesting > 0) {
      const made = opened(token);
      path.at(-1).append(token.tag === "table" ? element("div", { className: "wide", tabIndex: 0 }, made) : made);
      path.push(made);
    } else {
      path.at(-1).append(leaf(token));
    }
  }
  return path[0];
}

/** Divide a text into its top-level blocks, each with its tokens and its source. */
function blocksOf(text) {
  const lines = text.split(/\r\n?|\n/);
  const blocks = [];
  for (const token of parser.parse(text, {})) {
    if (token.level === 0 && token.nesting >= 0)
      blocks.push({ source: lines.slice(...token.map).join("\n"), tokens: [] });
    blocks.at(-1).tokens.push(token);
  }
  return blocks;
}

/** An element that shows a growing text. Blocks that have not changed stay, and so does a selection in them. */
export class Markdown {
  element = element("div", { className: "markdown" });
  #sources = [];

  show(text) {
    const blocks = blocksOf(text);
    let same = 0;
    while (same < blocks.length && blocks[same].source === this.#sources[same]) same += 1;
    while (this.element.children.length > same) this.element.lastChild.remove();
    for (const block of blocks.slice(same)) this.element.append(build(block.tokens));
    this.#sources = blocks.map((block) => block.source);
  }
}
