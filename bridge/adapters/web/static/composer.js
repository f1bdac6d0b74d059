// The message box. Its mode decides whether a line is chat, a question or a task.

import { pinToBottom } from "./auto-scroll.js";
import { isMaskedCommand, parseCommand, sendLine } from "./chat-commands.js";
import { handleCompletionKey, hideCompletions } from "./completions.js";
import { $, setChildren } from "./dom.js";
import { showReply } from "./feed.js";
import { callOperation } from "./operations.js";
import { onReset, onStatus, store } from "./store.js";

const MODES = {
  chat: { action: "Send", placeholder: "Message the room, or / for commands", hint: "To the members" },
  question: { action: "Ask", placeholder: "Ask the AI a question", hint: "The AI answers; nothing runs" },
  task: { action: "Run", placeholder: "Describe a task for the AI", hint: "The AI works in the sandbox" },
  advice: {
    action: "Ask",
    placeholder: "Describe a task. The AI is off, so it only advises",
    hint: "The AI is off; nothing runs",
  },
  command: { action: "Send", placeholder: "", hint: "A command to the room" },
};

const form = $("#composer");
const input = $("#message-input");
const checkInput = $("#check-input");
const modeInputs = form.elements.mode;

let lastSentMessage = "";

function getEffectiveMode() {
  if (parseCommand(input.value)) return "command";
  return modeInputs.value === "task" && store.status?.ai === "off" ? "advice" : modeInputs.value;
}

function updateComposer() {
  const mode = (form.dataset.mode = getEffectiveMode());
  const { action, placeholder, hint } = MODES[mode];
  input.placeholder = placeholder;
  setChildren($("#send"), action);
  setChildren($("#composer-hint"), hint);
  $("#check-row").hidden = mode !== "task";
  input.style.height = "auto";
  if (input.scrollHeight) input.style.height = `${input.scrollHeight}px`;
  const text = isMaskedCommand(input.value) ? "" : input.value;
  sessionStorage.draft = JSON.stringify({ text, check: checkInput.value, mode: modeInputs.value });
}

export function setMode(mode) {
  modeInputs.value = mode;
  updateComposer();
  input.focus();
}

function sendMessage(text, check) {
  if (parseCommand(text) || modeInputs.value === "chat") return sendLine(text);
  if (modeInputs.value === "question") return callOperation("ask_question", { text });
  return callOperation("submit_task", { text, checks: check.trim() ? [check] : [] });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const [text, check] = [input.value, $("#check-row").hidden ? "" : checkInput.value];
  if (!text.trim()) return;
  lastSentMessage = isMaskedCommand(text) ? "" : text;
  input.value = "";
  if (check) checkInput.value = "";
  input.focus();
  hideCompletions();
  updateComposer();
  pinToBottom();
  try {
    await sendMessage(text, check);
  } catch (error) {
    showReply(error.message, true);
    if (input.value) return;
    // Do not change the focus: it may have moved to a password field since the submit.
    input.value = text;
    checkInput.value ||= check;
    input.setSelectionRange(0, text.length);
    updateComposer();
  }
};

input.onkeydown = (event) => {
  const { key, isComposing, shiftKey } = event;
  if (isComposing || shiftKey) return;
  if (handleCompletionKey(key)) return event.preventDefault();
  if (key === "Enter") form.requestSubmit();
  else if (key === "ArrowUp" && !input.value) input.value = lastSentMessage;
  else return;
  event.preventDefault();
  updateComposer();
};

for (const element of [input, checkInput, $("#modes")]) element.addEventListener("input", updateComposer);
// Arrow keys also click a radio button, with a `detail` of 0, and must keep the focus.
$("#modes").onclick = ({ detail }) => detail && setTimeout(() => input.focus());
// The last message may contain a text that has been redacted.
onReset(() => (lastSentMessage = ""));
onStatus(({ isGranted }) => {
  $("#modes [value=task]").parentElement.hidden = !isGranted;
  if (!isGranted && modeInputs.value === "task") modeInputs.value = "question";
  if (form.dataset.mode !== getEffectiveMode()) updateComposer();
});

const draft = JSON.parse(sessionStorage.draft ?? "{}");
[input.value, checkInput.value, modeInputs.value] = [draft.text ?? "", draft.check ?? "", draft.mode ?? "chat"];
updateComposer();
