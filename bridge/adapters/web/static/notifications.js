// Tells this member that something waits for them: in the title, and with a browser notification.

import { escapeControlCharacters } from "./dom.js";
import { onStatus } from "./store.js";

// Maps the key of each waiting item to its notification, or to null if none was shown.
const notifications = new Map();

/** Returns `[key, text]` pairs. The texts omit commands and questions, since a lock screen may show them. */
function listWaitingItems({ status: { running_tasks: tasks, queue, terminals, members }, member, isOwner, isGranted }) {
  const isBlocking = ({ name }) =>
    tasks.some((task) => task.terminal === name) || (name === "main" && queue.length && !tasks.length);
  const isAbsent = ({ id }) => !members.some((other) => other.id === id && other.present);
  return [
    ...tasks.map(({ number, approval }) =>
      isOwner && approval && [`approval-${approval.number}`, `Task ${number} waits for your approval`]
    ),
    ...tasks.map(({ number, question }) =>
      isGranted && question && [`question-${number}-${question.expires}`, `Task ${number} has a question`]
    ),
    ...terminals.map(({ name, input, driver }) =>
      isGranted && input && !driver && [`input-${name}`, `Terminal ${name} waits for input`]
    ),
    ...terminals.filter(isBlocking).map(({ name, driver }) =>
      driver && (driver.id === member.id || (isOwner && isAbsent(driver))) &&
      [`driver-${name}`, `A task waits for the keyboard of ${name}`]
    ),
  ].filter(Boolean);
}

function showNotification(room, key, text) {
  if (document.hasFocus() || globalThis.Notification?.permission !== "granted") return null;
  try {
    // The tag merges the notifications of a member's several tabs.
    const notification = new Notification(`${room} · codriver`, {
      body: escapeControlCharacters(text),
      tag: `${room}-${key}`,
    });
    notification.onclick = () => focus();
    return notification;
  } catch {
    // Chrome on Android allows notifications only from a service worker.
    return null;
  }
}

onStatus((store) => {
  const items = new Map(listWaitingItems(store));
  const { room } = store.status;
  document.title = `${items.size ? "● " : ""}${room} · codriver`;
  for (const [key, notification] of notifications) {
    if (items.has(key)) continue;
    notification?.close();
    notifications.delete(key);
  }
  for (const [key, text] of items) {
    if (!notifications.has(key)) notifications.set(key, showNotification(room, key, text));
  }
});
