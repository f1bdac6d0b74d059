// The controls at the bottom of a task's card: steer, answer, continue and undo.

import { confirmAction } from "./dialogs.js";
import { formatClockTime, h, renderIfChanged } from "./dom.js";
import { callOperation, renderButton, renderTextForm, runOperation } from "./operations.js";
import { store } from "./store.js";
import { showToast } from "./toast.js";

/** `result` is set once the task has ended. */
export function updateTaskControls(container, taskId, result) {
  const { status, isGranted, isOwner } = store;
  const task = status.running_tasks.find(({ number }) => number === taskId);
  const canUndo = isOwner && !!result?.changed.length;
  const typedText = container.querySelector("input")?.value;
  renderIfChanged(container, [isGranted, !!result, !result && !!task, task?.question, canUndo], () => {
    if (!isGranted) return null;
    if (result) return renderEndedControls(taskId, canUndo, typedText);
    return task && renderRunningControls(taskId, task.question, typedText);
  });
}

/** A form that calls `operation` with the field's text. `typedText` is carried over from the form that it replaces. */
function renderTaskForm(operation, taskId, typedText, options) {
  const form = renderTextForm({ ...options, submit: (text) => runOperation(operation, { task_id: taskId, text }) });
  Object.assign(form.querySelector("input"), { name: "text", value: typedText ?? "" });
  return form;
}

function renderRunningControls(taskId, question, typedText) {
  if (!question) {
    const options = { label: `Steer task ${taskId}`, placeholder: "Tell the AI to change course", action: "Steer" };
    return renderTaskForm("steer_task", taskId, typedText, options);
  }
  const placeholder = `Your answer, by ${formatClockTime(question.expires)}`;
  const options = { label: `Answer task ${taskId}`, placeholder, action: "Answer", classes: ".primary" };
  return renderTaskForm("answer_question", taskId, typedText, options);
}

export async function undoTask(taskId) {
  const question = `Restore the files as they were before task ${taskId}? Later tasks are reverted too.`;
  if (!await confirmAction(question, "Restore")) return;
  try {
    await callOperation("undo_change", { task_id: taskId });
  } catch (error) {
    if (store.status.running) return showToast(error.message, true);
    if (!await confirmAction(error.message, "Restore anyway")) return;
    await runOperation("undo_change", { task_id: taskId, force: true });
  }
}

function renderEndedControls(taskId, canUndo, typedText) {
  const options = {
    label: `Continue task ${taskId}`,
    placeholder: "What next? (optional)",
    action: "Continue",
    required: false,
  };
  const form = Object.assign(renderTaskForm("continue_task", taskId, typedText, options), { hidden: !typedText });
  const showForm = () => {
    [form.hidden, continueButton.hidden] = [false, true];
    form.querySelector("input").focus();
  };
  const continueButton = renderButton("Continue…", showForm, ".subtle", { hidden: !form.hidden });
  const undo = () => undoTask(taskId);
  return h("div.actions", form, continueButton, canUndo && renderButton(`Undo to before #${taskId}`, undo, ".subtle"));
}
