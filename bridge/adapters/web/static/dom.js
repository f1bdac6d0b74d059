// DOM helpers. All elements are built here from text nodes; no string is parsed as HTML.

// A revoked link detaches the body, and handlers that run later must still find its elements.
const page = document.body;
export const $ = (selector) => page.querySelector(selector);

// Control, direction and zero-width characters could disguise a command, so they are escaped.
// A zero-width joiner inside an emoji is exempt.
const CONTROL_CHARACTERS = /(?![\n\t]|\u200d\p{Extended_Pictographic})[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
export const escapeControlCharacters = (text) =>
  text.replace(CONTROL_CHARACTERS, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

/** h("p.note", {title: "…"}, child, …). Falsy children are omitted. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return setChildren(element, ...children);
}

export function setChildren(element, ...children) {
  const nodes = children.flat(Infinity).filter(Boolean);
  element.replaceChildren(...nodes.map((child) => (child instanceof Node ? child : escapeControlCharacters(child))));
  return element;
}

/** If `update` removes the focused control, focuses its successor with the same `name`, or a default. */
function preserveFocus(container, update) {
  const focused = container.contains(document.activeElement) && document.activeElement;
  update();
  if (!focused || focused === document.activeElement) return;
  const successor = focused.name && container.querySelector(`[name="${CSS.escape(focused.name)}"]`);
  // On a touch screen, focusing a text field would open the keyboard.
  const input = matchMedia("(pointer: fine)").matches && $("#message-input");
  const candidates = [focused, successor, input, $("#tabs [aria-selected=true]")];
  candidates.find((element) => element && element.checkVisibility())?.focus({ preventScroll: true });
}

/** Renders only when `key` differs, so that focus and scrolling survive other changes. */
export function renderIfChanged(element, key, renderChildren) {
  const renderedKey = JSON.stringify(key);
  if (element.renderedKey !== renderedKey) preserveFocus(element, () => setChildren(element, renderChildren()));
  element.renderedKey = renderedKey;
}

/** Keeps the element of each unchanged item, with the text that was typed into it. */
export function renderList(element, items, renderItem) {
  const previous = element.itemElements ?? new Map();
  const keys = items.map((item) => JSON.stringify(item));
  element.itemElements = new Map(keys.map((key, index) => [key, previous.get(key) ?? renderItem(items[index])]));
  preserveFocus(element, () => {
    for (const [key, child] of previous) if (!element.itemElements.has(key)) child.remove();
    [...element.itemElements.values()].forEach((child, index) => {
      if (element.children[index] !== child) element.insertBefore(child, element.children[index] ?? null);
    });
  });
}

export const formatClockTime = (timestamp) => new Date(timestamp * 1000).toTimeString().slice(0, 5);

export function renderTime(timestamp) {
  const date = new Date(timestamp * 1000);
  // The page stays open for days, so today's times carry their date too, hidden until midnight.
  const day = h("span.day", `${date.toLocaleDateString([], { month: "short", day: "numeric" })} `);
  day.hidden = date.toDateString() === new Date().toDateString();
  return h("time", { title: date.toString() }, day, formatClockTime(timestamp));
}

function revealDatesAtMidnight() {
  setTimeout(() => {
    for (const day of page.querySelectorAll("time .day")) day.hidden = false;
    revealDatesAtMidnight();
  }, new Date().setHours(24, 0, 0, 0) - Date.now());
}
revealDatesAtMidnight();

const hues = new Map();

export function renderMember(member) {
  const name = h("b.name", member.name);
  // Increments of the golden angle keep any number of hues distinct.
  if (!hues.has(member.id)) hues.set(member.id, 200 + hues.size * 137.5);
  name.style.setProperty("--hue", hues.get(member.id));
  return name;
}

export const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
