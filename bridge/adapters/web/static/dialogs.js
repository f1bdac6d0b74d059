// Modal dialogs.

import { h } from "./dom.js";
import { onReset } from "./store.js";

/** Displays `content` in a dialog that is removed when it closes. */
export function openDialog(title, content, classes = "") {
  const closeButton = h("button.subtle", { ariaLabel: "Close", onclick: () => dialog.close() }, "✕");
  const dialog = h(
    `dialog.transient${classes}`,
    { ariaLabel: title },
    h("div.dialog-title", h("h2", title), closeButton),
    content,
  );
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog.transient")) dialog.close();
}

/** Resolves to whether the user pressed the button labelled `actionLabel`. */
export function confirmAction(question, actionLabel) {
  const buttons = [h("button", { autofocus: true }, "Cancel"), h("button.primary", { value: "confirm" }, actionLabel)];
  const dialog = openDialog(actionLabel, h("form", { method: "dialog" }, h("p", question), h("div.actions", buttons)));
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "confirm")));
}

// A dialog may display a text that has been redacted.
onReset(closeDialogs);
