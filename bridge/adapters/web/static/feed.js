// The room's history as messages, notices and task cards.

import { isPinned, pinToBottom, preserveScrollPosition } from "./auto-scroll.js";
import { getJson } from "./connection.js";
import { $, h } from "./dom.js";
import { renderRoomEntry } from "./event-view.js";
import { getOpenTasks, onStatus, store } from "./store.js";
import { TaskCard } from "./task-card.js";
import { reportErrors, showToast } from "./toast.js";

// Bounds the memory of a long-lived page. "Show earlier" loads discarded entries again.
const MAX_ELEMENTS = 600;
const feed = $("#feed");

const cards = new Map();
// The range of entries that the feed displays.
let [firstSeq, lastSeq] = [1, undefined];

export const getLastSeq = () => lastSeq;
export const findCard = (taskId) => cards.get(taskId);

/** Appends `entry` to `container`. `requests` holds the task_queued events of a history page. */
function renderEntry(entry, container, requests = {}) {
  const { seq, task, event } = entry;
  if (!task) return container.append(renderRoomEntry(entry) ?? "");
  const card = cards.get(task) ?? createCard(task, requests[task], event.type === "task_queued");
  // A card is positioned at its latest start. Until that entry is loaded, it stays where it was created.
  const isStart = event.type === "task_started";
  if (!card.element.parentNode || (isStart && (!card.isAtStart || seq > card.element.dataset.seq))) {
    card.isAtStart = isStart;
    card.element.dataset.seq = seq || lastSeq;
    container.append(card.element);
  }
  card.addEntry(entry);
}

function createCard(taskId, request, hasFirstEntry) {
  const card = new TaskCard(taskId, request);
  card.element.id = `task-${taskId}`;
  cards.set(taskId, card);
  if (!hasFirstEntry) card.loadEntries();
  return card;
}

function setFirstSeq(seq) {
  firstSeq = seq;
  $("#load-older").hidden = seq <= 1;
}

export function setPage({ entries, tasks }) {
  feed.replaceChildren();
  cards.clear();
  setFirstSeq(entries[0]?.seq ?? 1);
  lastSeq = entries.at(-1)?.seq;
  for (const entry of entries) renderEntry(entry, feed, tasks);
  // An open task may have no entry on this page, and its card holds its controls.
  for (const taskId of Object.keys(tasks).map(Number).filter((id) => !cards.has(id)).reverse()) {
    const { element } = createCard(taskId, tasks[taskId], false);
    element.dataset.seq = firstSeq;
    feed.prepend(element);
  }
  updateCards();
}

export function addEntry(entry) {
  lastSeq = entry.seq || lastSeq;
  renderEntry(entry, feed);
  if (isPinned && feed.childElementCount > MAX_ELEMENTS) discardOldElements();
}

/** `outputs` maps a task's id to the latest output of its running call. */
export function setLiveOutputs(outputs) {
  for (const [taskId, text] of Object.entries(outputs)) cards.get(Number(taskId))?.setLiveOutput(text);
}

function discardOldElements() {
  const elements = [...feed.children];
  const oldElements = new Set(elements.splice(0, elements.length - MAX_ELEMENTS / 2));
  setFirstSeq(Number(elements.find(({ dataset }) => dataset.seq)?.dataset.seq ?? lastSeq + 1));
  const openTaskIds = getOpenTasks().map(({ number }) => number);
  for (const [taskId, card] of cards) {
    // "Show earlier" could not rebuild a card that has later entries.
    if (card.lastSeq >= firstSeq || openTaskIds.includes(taskId)) oldElements.delete(card.element);
    else if (oldElements.has(card.element)) cards.delete(taskId);
  }
  for (const element of oldElements) element.remove();
}

async function loadOlderPage() {
  const before = firstSeq;
  const { entries, tasks } = await getJson("history", { before });
  if (before !== firstSeq) return;
  preserveScrollPosition(() => {
    const fragment = new DocumentFragment();
    for (const entry of entries) renderEntry(entry, fragment, tasks);
    feed.prepend(fragment);
    setFirstSeq(entries[0].seq);
  });
}

/** Shows a reply that only this member receives. It is not part of the history. */
export function showReply(content, isRefusal = false) {
  feed.append(
    h(`div.reply${isRefusal ? ".refused" : ""}`, h("div.header", "Only you see this"), h("div.body", content)),
  );
  pinToBottom();
  if (isRefusal && $("#chat").hidden) showToast(content, true);
}

function updateCards() {
  if (store.status) { for (const card of cards.values()) card.updateControls(); }
}

onStatus(updateCards);
$("#load-older").onclick = () => reportErrors(loadOlderPage());
