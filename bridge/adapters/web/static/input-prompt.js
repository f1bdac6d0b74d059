// The field for a command that waits for input. Focus leaves it only at the user's request.

import { sendFrame } from "./connection.js";
import { $, setChildren } from "./dom.js";
import { showPanel } from "./panels.js";

const form = $("#input-prompt");
const field = $("#input-prompt-value");

let prompt = null;
let shouldTakeFocus = false;

/** `input` is the prompt that this member may answer, or null. Returns whether it is new and takes the focus. */
export function showPrompt(input, { isRequester, isDriving }) {
  if (input?.secret === prompt?.secret && input?.terminal === prompt?.terminal) return false;
  prompt = input;
  // A driver of another terminal would type their next command into this prompt.
  shouldTakeFocus = !!input && !isDriving && (isRequester || input.secret);
  // Text that was typed for one prompt is never shown or sent for another.
  form.reset();
  field.type = !input || input.secret ? "password" : "text";
  const label = input
    ? `The command in ${input.terminal} waits for ${input.secret ? "a password" : "input"}`
    : "No command waits: keys are discarded. Esc moves to the chat.";
  setChildren($("#input-prompt label"), label);
  form.hidden = !input && !form.contains(document.activeElement);
  focusPrompt();
  return shouldTakeFocus;
}

function focusPrompt() {
  if (!shouldTakeFocus) return;
  showPanel("terminal");
  field.focus();
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (prompt) sendFrame({ type: "keys", terminal: prompt.terminal, text: `${field.value}\r` });
  form.reset();
  field.focus();
};

field.onkeydown = (event) => {
  if (event.key === "Tab" && !prompt) event.preventDefault();
  if (event.key !== "Escape") return;
  showPanel("chat");
  $("#message-input").focus();
};

// Not on blur, which also fires when the user switches to a password manager.
addEventListener("focusin", ({ target }) => {
  if (prompt || form.contains(target)) return;
  form.hidden = true;
  form.reset();
});

// An open modal dialog blocks the focus change, so retry it when the dialog closes.
addEventListener("close", focusPrompt, true);
$("#screen").addEventListener("click", () => prompt && !$("#terminal.driving") && field.focus());
