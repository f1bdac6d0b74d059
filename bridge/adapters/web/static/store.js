// The room's current status, and the subscriptions to its changes.

/** `member` and `status` are null until the first welcome frame. */
export const store = { member: null, status: null, commands: [], isGranted: false, isOwner: false, isOnline: false };

const listeners = { status: [], entry: [], reset: [] };

/** Calls `listener(store)` after each change of the status or the connection. */
export const onStatus = (listener) => listeners.status.push(listener);
/** Calls `listener({seq, at, task, event, view})` for each new stored entry. */
export const onEntry = (listener) => listeners.entry.push(listener);
/** Calls `listener()` when loaded data is stale: at the start, after a long gap and after a redaction. */
export const onReset = (listener) => listeners.reset.push(listener);

export function publish(topic, value) {
  for (const listener of listeners[topic]) listener(value);
}

export function updateStore(changes) {
  Object.assign(store, changes);
  if (!store.status) return;
  store.isOwner = store.member.owner;
  store.isGranted = store.status.members.some(({ id, granted }) => id === store.member.id && granted);
  publish("status", store);
}

/** Returns the running tasks, then the queued ones. */
export const getOpenTasks = () => [...store.status.running_tasks, ...store.status.queue];
