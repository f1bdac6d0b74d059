// What the workbench panels have in common.

import { sendRequest } from "../connection.js";
import { h, setChildren } from "../dom.js";
import { saveFile } from "../file-transfer.js";
import { reportErrors } from "../toast.js";

export const WORKSPACE = "/workspace";
export const getRelativePath = (path) => path.replace(/^\/workspace\/(?=.)/, "");

/** Saves the response of a GET request under the name that the server gives it. */
export function downloadResponse(endpoint, query) {
  const save = async (response) => {
    const name = response.headers.get("Content-Disposition").split("''")[1];
    saveFile(decodeURIComponent(name), await response.blob());
  };
  return reportErrors(sendRequest("GET", endpoint, query).then(save));
}

/** Shows `render(value)` or the error in `element`, unless a later call for `element` has begun. */
export async function loadInto(element, promise, render) {
  element.pendingPromise = promise;
  element.ariaBusy = true;
  const renderResult = await promise.then(
    (value) => () => render(value),
    (error) => () => h("p.load-error", { role: "alert" }, error.message),
  );
  if (element.pendingPromise !== promise) return;
  element.ariaBusy = false;
  const focusKey = element.contains(document.activeElement) && document.activeElement.focusKey;
  setChildren(element, renderResult());
  if (focusKey) [...element.querySelectorAll("button, summary")].find((it) => it.focusKey === focusKey)?.focus();
}

/** A disclosure whose content is requested each time it opens. */
export function renderLazyDetails(classes, summary, load, render) {
  const content = h("div");
  const ontoggle = ({ target }) => target.open && loadInto(content, load(), render);
  return h(`details${classes}`, { ontoggle }, h("summary", summary), content);
}

/** Renders `items` in batches, as laying out thousands of rows at once takes seconds. */
export function renderInBatches(container, items, renderItem, batchSize = 200) {
  let count = 0;
  const button = h("button.show-more", { type: "button", onclick: appendBatch });
  function appendBatch() {
    container.append(...items.slice(count, count += batchSize).map(renderItem));
    setChildren(button, `Show more (${(items.length - count).toLocaleString("en")} left)`);
    button.hidden = count >= items.length;
  }
  appendBatch();
  return button;
}

export function formatSize(byteCount) {
  const exponent = Math.min(4, Math.floor(Math.log2(byteCount || 1) / 10));
  return `${(byteCount / 1024 ** exponent).toFixed(exponent ? 1 : 0)} ${["B", "KB", "MB", "GB", "TB"][exponent]}`;
}
