// Short notices that are visible on every tab.

import { $, h, setChildren } from "./dom.js";

const TOAST_MS = 8000;
const container = $("#toast");
let timer;

/** An error stays until it is dismissed or replaced. */
export function showToast(content, isError = false) {
  const dismiss = () => setChildren(container);
  const button = h("button.subtle", { onclick: dismiss, ariaLabel: "Dismiss" }, "✕");
  setChildren(container, h(isError ? "div.error" : "div", h("div", content), button));
  clearTimeout(timer);
  if (!isError) timer = setTimeout(dismiss, TOAST_MS);
}

/** Resolves to the value of `promise`, or shows its error and resolves to undefined. */
export const reportErrors = (promise) => promise.catch((error) => void showToast(error.message, true));
