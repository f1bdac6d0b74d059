// Keeps the feed scrolled to its end until the user scrolls up.

import { $ } from "./dom.js";

const BOTTOM_TOLERANCE_PIXELS = 30;
const INPUT_WINDOW_MS = 1000;
const scroller = $("#scroller");

export let isPinned = true;
// The browser also scrolls when the layout changes, so only a scroll that follows an input unpins.
let lastInputTime = -Infinity;
let isDraggingScrollbar = false;
let previousTop = 0;

const isAtBottom = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < BOTTOM_TOLERANCE_PIXELS;

function setPinned(value) {
  isPinned = value;
  $("#scroll-to-latest").hidden = isPinned || isAtBottom();
}

export function pinToBottom() {
  setPinned(true);
  scroller.scrollTop = scroller.scrollHeight;
}

export const unpin = () => setPinned(false);

/** Calls `prependContent`, and keeps the visible content at its position. */
export function preserveScrollPosition(prependContent) {
  const distanceFromBottom = scroller.scrollHeight - scroller.scrollTop;
  prependContent();
  scroller.scrollTop = scroller.scrollHeight - distanceFromBottom;
  unpin();
}

for (const type of ["wheel", "touchmove", "keydown"]) {
  scroller.addEventListener(type, ({ target, timeStamp }) => {
    if (type !== "keydown" || !target.matches("input")) lastInputTime = timeStamp;
  }, { passive: true });
}
addEventListener("mousedown", ({ target }) => (isDraggingScrollbar = target === scroller));
addEventListener("mouseup", () => (isDraggingScrollbar = false));
scroller.addEventListener("scroll", ({ timeStamp }) => {
  const isByUser = isDraggingScrollbar || timeStamp - lastInputTime < INPUT_WINDOW_MS;
  setPinned(isAtBottom() || (isPinned && !(isByUser && scroller.scrollTop < previousTop)));
  previousTop = scroller.scrollTop;
});
// Content that the user expands must not push its own summary out of view.
scroller.addEventListener("click", ({ target }) => target.closest("summary") && unpin());
$("#scroll-to-latest").onclick = pinToBottom;

const observer = new ResizeObserver(() => (isPinned || isAtBottom() ? pinToBottom() : unpin()));
observer.observe($("#feed"));
observer.observe(scroller);
