// Shows a task, a step or an entry. One that the feed has not loaded opens in a dialog.

import { getJson } from "./connection.js";
import { closeDialogs, openDialog } from "./dialogs.js";
import { $, h } from "./dom.js";
import { renderRoomEntry } from "./event-view.js";
import { findCard } from "./feed.js";
import { revealElement } from "./highlight.js";
import { showPanel } from "./panels.js";
import { TaskCard } from "./task-card.js";
import { reportErrors } from "./toast.js";

const CONTEXT_ENTRY_COUNT = 20;

async function showCard(taskId) {
  closeDialogs();
  let card = findCard(taskId);
  if (card && !card.element.hidden) {
    await card.loading;
    showPanel("chat");
    return card;
  }
  const entries = await getJson("task", { id: taskId });
  card = new TaskCard(taskId, entries[0].event);
  for (const entry of entries) card.addEntry(entry);
  card.element.hidden = false;
  openDialog(`Task ${taskId}`, card.element, ".wide");
  return card;
}

async function showEntry({ seq, task }, quote) {
  const selector = `[data-seq="${seq}"]`;
  if (task) {
    const { element } = await showCard(task);
    return revealElement(element.querySelector(selector) ?? element, quote);
  }
  closeDialogs();
  if ($(`#feed ${selector}`)) {
    showPanel("chat");
    return revealElement($(`#feed ${selector}`), quote);
  }
  const { entries } = await getJson("history", { before: seq + CONTEXT_ENTRY_COUNT, limit: 2 * CONTEXT_ENTRY_COUNT });
  const target = entries.find((entry) => entry.seq === seq);
  if (target?.task) return showEntry(target, quote);
  const excerpt = h("div", entries.filter((entry) => !entry.task).map(renderRoomEntry));
  openDialog("Earlier in the room", excerpt, ".wide");
  revealElement(excerpt.querySelector(selector) ?? excerpt, quote);
}

export const jumpToTask = (taskId) => reportErrors(showCard(taskId).then((card) => card.revealEnd()));

/** `stepNumber` is a 1-based index into the task's steps. */
export const jumpToStep = (taskId, stepNumber, quote) =>
  reportErrors(showCard(taskId).then((card) => card.revealStep(stepNumber, quote)));

/** `entry` is `{seq, task}`. Without `task`, the server is asked for it. */
export const jumpToEntry = (entry, quote) => reportErrors(showEntry(entry, quote));
