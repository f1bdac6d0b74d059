// Calls the room's typed operations, and builds the buttons and forms that do so.

import { postJson } from "./connection.js";
import { h } from "./dom.js";
import { reportErrors } from "./toast.js";

/** Resolves to `{value}`, or rejects with the room's refusal. */
export const callOperation = (name, parameters = {}) => postJson(`operations/${name}`, parameters);

/** Resolves to `{value}`, or shows the room's refusal and resolves to undefined. */
export const runOperation = (name, parameters) => reportErrors(callOperation(name, parameters));

export function renderButton(label, action, classes = "", properties = {}) {
  // The second click of a double click would hit the button that replaced this one.
  const onclick = ({ detail: clickCount }) => clickCount < 2 && action();
  return h(`button${classes}`, { type: "button", onclick, ...properties }, label);
}

/** A form with one text field. `submit(text)` resolves to a truthy value if the text was accepted. */
export function renderTextForm({ label, placeholder = label, action, submit, required = true, classes = "" }) {
  const field = h("input", { ariaLabel: label, placeholder, required, autocomplete: "off", autocapitalize: "off" });
  let isPending = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isPending) return;
    isPending = true;
    const text = field.value;
    // The field is cleared first, because the room's update may replace the form before the reply.
    field.value = "";
    if (!(await submit(text.trim()))) field.value ||= text;
    isPending = false;
  };
  return h("form.text-form", { onsubmit }, field, h(`button${classes}`, action));
}
