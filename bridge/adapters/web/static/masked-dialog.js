// The dialog for the value of /secret or /redact. The value is sent only to api/masked.

import { $, setChildren } from "./dom.js";
import { postJson } from "./connection.js";

const dialog = $("#masked");
const form = $("#masked form");
const field = $("#masked input");

// Resolves to the room's prompt, or to null if the room gave none.
let pendingPrompt = null;
// A password field drops line breaks, so a pasted multi-line value is kept here.
let pastedText = null;

const showError = (text) => setChildren($("#masked [role=alert]"), text);

/** Opens before the promise `prompt` resolves, so that keys typed ahead do not reach another field. */
export function openMaskedDialog(prompt) {
  setChildren($("#masked label"), "Value");
  showError("");
  dialog.showModal();
  pendingPrompt = prompt.then(
    (value) => (setChildren($("#masked label"), value.label), value),
    (error) => (showError(error.message), null),
  );
}

function clearField() {
  form.reset();
  pastedText = null;
}

field.oninput = () => (pastedText = null);
field.onpaste = (event) => {
  const text = event.clipboardData.getData("text");
  if (!/[\r\n]/.test(text.trim())) return;
  event.preventDefault();
  field.value = pastedText = text;
};

form.onsubmit = async (event) => {
  event.preventDefault();
  const value = pastedText ?? field.value;
  clearField();
  const prompt = await pendingPrompt;
  if (!prompt) return;
  try {
    const reply = await postJson("masked", { id: prompt.id, value });
    if (reply.refused) showError(reply.text);
    else dialog.close();
  } catch (error) {
    showError(error.message);
  }
};

$("#masked [type=button]").onclick = () => dialog.close();
dialog.addEventListener("close", clearField);
