// Renders Markdown as nodes built from marked's tokens. HTML stays text, and no image is loaded.

import { h } from "./dom.js";
import { reportErrors } from "./toast.js";
import { Marked } from "./vendor/marked.js";

// The lexer's worst case is superlinear, so a text that exceeds one of these limits is displayed verbatim.
const MAX_MARKDOWN_CHARACTERS = 20_000;
const MAX_SCANNED_CHARACTERS = 300_000;
const MAX_DEPTH = 32;
const LINK_PROTOCOLS = ["http:", "https:"];

let [scannedCount, depth] = [0, 0];

/** Each emphasis delimiter may scan the rest of its block. Returning false selects marked's own tokenizer. */
function countDelimiterScan(source) {
  if ("*_~".includes(source[0])) scannedCount += source.length;
  if (scannedCount > MAX_SCANNED_CHARACTERS) throw new RangeError("MAX_SCANNED_CHARACTERS exceeded");
  return false;
}

const marked = new Marked({ tokenizer: { emStrong: countDelimiterScan } });

export function renderMarkdown(text) {
  [scannedCount, depth] = [0, 0];
  try {
    if (text.length <= MAX_MARKDOWN_CHARACTERS) return h("div.prose", renderTokens(marked.lexer(text)));
  } catch {
    // A limit was exceeded, or deeply nested blocks overflowed the lexer's stack.
  }
  return h("div.prose", h("p", text));
}

/** Copy takes the displayed text, so that no hidden control character reaches a shell. */
export function renderCodeBlock(text) {
  const block = h("pre", { tabIndex: 0 }, text);
  const copyText = async () => {
    await navigator.clipboard.writeText(block.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  const button = h("button.copy", { type: "button", onclick: () => reportErrors(copyText()) }, "Copy");
  return h("div.code-block", block, button);
}

function renderTokens(tokens) {
  if (++depth > MAX_DEPTH) throw new RangeError("MAX_DEPTH exceeded");
  const nodes = tokens.map(renderToken);
  depth--;
  return nodes;
}

function renderToken(token) {
  const { type, text, raw, tokens } = token;
  switch (type) {
    case "space":
      return null;
    case "paragraph":
      return h("p", renderTokens(tokens));
    case "heading":
      return h("p.heading", renderTokens(tokens));
    case "blockquote":
    case "strong":
    case "em":
      return h(type, renderTokens(tokens));
    case "del":
      // Single tildes are usually home directories.
      return raw.startsWith("~~") ? h("del", renderTokens(tokens)) : raw;
    case "br":
    case "hr":
      return h(type);
    case "code":
      return renderCodeBlock(text);
    case "codespan":
      return h("code", text);
    case "list":
      return h(
        token.ordered ? "ol" : "ul",
        { start: token.start },
        token.items.map((item) => h("li", renderTokens(item.tokens))),
      );
    case "table":
      return renderTable(token);
    case "link":
      return renderLink(token);
    case "text":
      return tokens ? renderTokens(tokens) : raw;
    case "escape":
      return text;
    case "html":
    case "def":
      return token.block === false ? raw : h("p", raw.trimEnd());
    default:
      return raw;
  }
}

function renderLink({ href, text, raw, tokens }) {
  const url = URL.parse(href);
  if (!LINK_PROTOCOLS.includes(url?.protocol)) return raw;
  const properties = { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" };
  // The label could name another site than the link opens.
  return [h("a", properties, renderTokens(tokens)), text !== href && ` (${url.host})`];
}

function renderTable({ header, rows }) {
  const renderRow = (cells, tag) => h("tr", cells.map((cell) => h(tag, renderTokens(cell.tokens))));
  const table = h("table", h("thead", renderRow(header, "th")), h("tbody", rows.map((row) => renderRow(row, "td"))));
  return h("div.table-scroller", { tabIndex: 0 }, table);
}
