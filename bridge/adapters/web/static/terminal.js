// The xterm.js view of the selected terminal. It sends keys only while this member drives.

import { $ } from "./dom.js";
import { sendFrame, sendKeys } from "./connection.js";
import { FitAddon } from "./vendor/addon-fit.js";
import { Terminal } from "./vendor/xterm.js";

const [FONT_SIZE, PHONE_FONT_SIZE] = [13, 11];
const MIN_FONT_SIZE = 5;
const SCROLLBACK_LINES = 5000;
const [ESCAPE, NEWLINE] = [0x1b, 0x0a];
// Must exceed the size of a replay, or a requested replay would itself be skipped.
const MAX_BACKLOG_BYTES = 1 << 20;
// deno-fmt-ignore
const THEME = {
  overviewRulerBorder: "#101218",
  scrollbarSliderBackground: "#2c303c",
  background: "#101218",
  foreground: "#d5d9e2",
  cursor: "#d5d9e2",
  selectionBackground: "#39416b",
  black: "#2a2e39",
  red: "#f0837f",
  green: "#7fcf9a",
  yellow: "#e5c07b",
  blue: "#8aa4f5",
  magenta: "#c99bf0",
  cyan: "#72c7d4",
  white: "#d5d9e2",
  brightBlack: "#7c8496",
  brightRed: "#ff9d99",
  brightGreen: "#9be3b3",
  brightYellow: "#f3d599",
  brightBlue: "#a7bbff",
  brightMagenta: "#dcb6fb",
  brightCyan: "#93dce7",
  brightWhite: "#ffffff",
};

const terminal = new Terminal({
  fontFamily: getComputedStyle(document.body).getPropertyValue("--mono"),
  fontSize: FONT_SIZE,
  lineHeight: 1.15,
  scrollback: SCROLLBACK_LINES,
  overviewRuler: { width: 8 },
  theme: THEME,
  disableStdin: true,
  cursorInactiveStyle: "none",
});
const fitAddon = new FitAddon();
terminal.loadAddon(fitAddon);
const pane = $("#screen");
terminal.open(pane);

let isDriving = false;
let shown = { name: "main" };
// The sizes that this tab has requested, or null while it does not set the size.
let requestedSizes = null;
const formatSize = ({ rows, cols }) => `${rows}x${cols}`;
// Whether to answer terminal queries in the bytes being parsed.
let answersQueries = false;
let backlogBytes = 0;
let isDroppingOutput = false;
// Output that was in flight when another terminal was selected is discarded.
let isAwaitingReplay = false;

// A handler that returns true discards the sequence. Programs block on cursor position and device
// attribute queries, so the driver answers those. Other queries, links and OSC 52 are discarded.
const { parser } = terminal;
for (const final of "cn") {
  for (const prefix of ["", "?", ">"]) parser.registerCsiHandler({ prefix, final }, () => !answersQueries);
}
for (const prefix of ["", "?"]) {
  parser.registerCsiHandler({ prefix, intermediates: "$", final: "p" }, () => true);
}
parser.registerDcsHandler({ intermediates: "$", final: "q" }, () => true);
for (const code of [4, 8, 10, 11, 12, 52]) parser.registerOscHandler(code, () => true);

terminal.onData((text) => isDriving && sendKeys(new TextEncoder().encode(text)));
terminal.onBinary((text) => isDriving && sendKeys(Uint8Array.from(text, (byte) => byte.charCodeAt(0))));
// Returning false leaves the key to the browser: Ctrl-C copies while text is selected.
terminal.attachCustomKeyEventHandler((event) => {
  const { ctrlKey, key } = event;
  // A former driver's Tab would move the focus, and their next keys could reach the chat.
  if (key === "Tab") event.preventDefault();
  const isCopy = ctrlKey && key === "c" && terminal.hasSelection();
  if (isCopy) setTimeout(() => terminal.clearSelection());
  return isDriving && !isCopy && !(ctrlKey && key === "]");
});
new ResizeObserver(updateLayout).observe(pane);
// xterm.js scrolls up when it is resized while hidden, and then no longer follows the output.
// So a view that was at the bottom is kept there until the user's next input.
let isPinnedToBottom = true;
const isAtBottom = () => terminal.buffer.active.viewportY === terminal.buffer.active.baseY;
new ResizeObserver(() => (isPinnedToBottom ||= isAtBottom())).observe(pane);
for (const type of ["wheel", "pointerdown", "keydown"]) {
  pane.addEventListener(type, () => (isPinnedToBottom = false), { capture: true, passive: true });
}
terminal.onRender(() => {
  if (!isPinnedToBottom || isAtBottom()) return;
  // Scrolling is relative to the scrollbar, whose position is stale until it moves.
  terminal.scrollLines(-1);
  terminal.scrollToBottom();
});
terminal.buffer.onBufferChange(updateLayout);
for (const type of ["keydown", "click"]) pane.addEventListener(type, claimSize, true);

export function writeOutput(bytes) {
  const isReplay = bytes[0] === ESCAPE && bytes[1] === 0x63;
  // A hidden tab parses slowly. It drops output until the backlog drains, then requests a replay.
  if (backlogBytes > MAX_BACKLOG_BYTES && !isDroppingOutput) {
    terminal.write("", () => ((isDroppingOutput = false), watchScreen()));
    isDroppingOutput = true;
  }
  if (isReplay) isAwaitingReplay = false;
  if (isDroppingOutput || isAwaitingReplay) return;
  // Of a driver's several tabs, only the focused one answers queries.
  const isLive = isDriving && !isReplay && document.hasFocus();
  backlogBytes += bytes.length;
  terminal.write("", () => (answersQueries = isLive));
  const [start, end] = findSkippableRange(bytes);
  terminal.write(bytes.subarray(0, start));
  terminal.write(bytes.subarray(end), () => (backlogBytes -= bytes.length));
}

/** Returns the range of plain lines that exceed the scrollback. Parsing them would block the page. */
function findSkippableRange(bytes) {
  let end = bytes.length;
  for (let line = 0; line < SCROLLBACK_LINES && end > 0; line++) end = bytes.lastIndexOf(NEWLINE, end - 1);
  if (end <= 0) return [0, 0];
  return [bytes.indexOf(NEWLINE, bytes.lastIndexOf(ESCAPE, end) + 1), end];
}

/** Displays the terminal with the status `next`. */
export function showTerminal(next, isDriver) {
  const previous = shown;
  const hasDriverChanged = isDriver !== isDriving || next.driver?.id !== previous.driver?.id;
  const hasSizeChanged = formatSize(next) !== formatSize(previous);
  [shown, isDriving] = [next, isDriver];
  terminal.options.disableStdin = !isDriver;
  terminal.textarea.tabIndex = isDriver ? 0 : -1;
  // A size that this tab did not request comes from another tab of the driver.
  if (!isDriver || (hasSizeChanged && !requestedSizes?.has(formatSize(next)))) requestedSizes = null;
  if (next.name !== previous.name) watchScreen();
  if (hasDriverChanged || hasSizeChanged) updateLayout();
}

/** Requests a replay of the displayed terminal, and then its new output. */
export function watchScreen() {
  isAwaitingReplay = true;
  sendFrame({ type: "watch", terminal: shown.name });
}

/** Of a driver's several tabs, the one that they last used sets the terminal's size. */
export function claimSize() {
  if (!isDriving || requestedSizes) return;
  requestedSizes = new Set();
  updateLayout();
}

export const resetScreen = () => terminal.write("\x1bc");

export const focusTerminal = () => terminal.focus();

function updateLayout() {
  const { rows, cols, driver } = shown;
  // Plain output wraps to the pane. A driver's shell and a full-screen program need the real size.
  const usesRemoteSize = !requestedSizes && (driver || terminal.buffer.active.type === "alternate");
  if (usesRemoteSize) terminal.resize(cols, rows);
  if (!pane.offsetWidth) return;
  terminal.options.fontSize = pane.offsetWidth < 500 ? PHONE_FONT_SIZE : FONT_SIZE;
  if (usesRemoteSize) {
    const fitsPane = (available) => available.rows >= rows && available.cols >= cols;
    while (terminal.options.fontSize > MIN_FONT_SIZE && !fitsPane(fitAddon.proposeDimensions())) {
      terminal.options.fontSize -= 0.5;
    }
    return;
  }
  fitAddon.fit();
  if (!requestedSizes) return;
  requestedSizes.add(formatSize(terminal));
  sendFrame({ type: "resize", rows: terminal.rows, cols: terminal.cols });
}
