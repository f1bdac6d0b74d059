// Scrolls to an element of the history, and marks a quoted text in it.

import { unpin } from "./auto-scroll.js";
import { escapeControlCharacters } from "./dom.js";

export function revealElement(element, quote = "") {
  unpin();
  document.querySelector(".highlighted")?.classList.remove("highlighted");
  element.classList.add("highlighted");
  for (const details of element.querySelectorAll(":scope:not(.card) details")) details.open = true;
  if (element.matches("details")) element.open = true;
  const mark = markText(element, escapeControlCharacters(quote.trim()));
  element.scrollIntoView({ block: "start" });
  mark?.scrollIntoView({ block: "center" });
  const focusTarget = element.querySelector(":scope > summary") ?? Object.assign(element, { tabIndex: -1 });
  focusTarget.focus({ preventScroll: true });
}

/** Wraps a match of `quote` in a mark element. A match in a step's output precedes one in its command. */
function markText(element, quote) {
  for (const mark of document.querySelectorAll("mark.quote")) {
    const { parentNode } = mark;
    mark.replaceWith(...mark.childNodes);
    parentNode.normalize();
  }
  if (!quote) return null;
  const pattern = new RegExp(quote.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"), "i");
  for (const root of [...element.querySelectorAll(".output"), element]) {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const match = pattern.exec(walker.currentNode.data);
      if (!match) continue;
      const [range, mark] = [new Range(), Object.assign(document.createElement("mark"), { className: "quote" })];
      range.setStart(walker.currentNode, match.index);
      range.setEnd(walker.currentNode, match.index + match[0].length);
      range.surroundContents(mark);
      return mark;
    }
  }
  return null;
}
