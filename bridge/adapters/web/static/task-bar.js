// What runs, waits or needs a decision. It is visible on every tab.

import { $, formatClockTime, formatCount, h, renderList, renderMember } from "./dom.js";
import { renderNotice, renderPreview } from "./event-view.js";
import { jumpToTask } from "./navigation.js";
import { renderButton, renderTextForm, runOperation } from "./operations.js";
import { showPanel } from "./panels.js";
import { onEntry, onStatus, store } from "./store.js";
import { selectTerminal } from "./terminal-panel.js";
import { showToast } from "./toast.js";

function renderApproval({ taskId, approval, isCommand }) {
  const { number, tool, preview, expires } = approval;
  const reject = (reason) => runOperation("reject_call", { request_id: number, reason });
  const approve = () => runOperation("approve_call", { request_id: number });
  const lineCount = preview.trimEnd().split("\n").length;
  return h(
    "div.approval",
    h(
      "div.header",
      h("h2", `#${taskId} asks to ${isCommand ? "run" : "call "}`, !isCommand && h("code", tool)),
      h("span", lineCount > 1 && `${formatCount(lineCount, "line")} · `, `expires ${formatClockTime(expires)}`),
    ),
    renderPreview(approval, isCommand),
    store.isOwner
      ? h(
        "div.actions",
        renderTextForm({
          label: "Reason for rejecting",
          placeholder: "Why not?",
          action: "Reject",
          required: false,
          submit: reject,
        }),
        renderButton("Approve", approve, ".primary"),
      )
      : h("p.muted", "The owner decides."),
  );
}

/** Returns what a running task waits for, or null. */
function findBlocker({ approval, question, terminal: name }, terminals) {
  const { driver, input } = terminals.find((terminal) => terminal.name === name) ?? {};
  if (approval) return "approval";
  if (question) return "an answer";
  return driver ? `${driver.name} to release the keyboard` : input && "input";
}

function renderTaskRow({ number, text, terminal, isQueued, blocker, hasQuestion, isGranted }) {
  const state = blocker ? `waits for ${blocker}` : isQueued ? "is queued" : "is running";
  const label = [h("b", `#${number} ${state}`), " ", text];
  const showTask = () => {
    if (blocker !== "input") return jumpToTask(number);
    showPanel("terminal");
    selectTerminal(terminal);
  };
  const stop = () => runOperation("stop_task", { task_id: number });
  return h(
    `li.${isQueued ? "queued" : blocker ? "waiting" : "busy"}`,
    renderButton(label, showTask, ".task-link", { title: `#${number} ${state}: ${text}`, name: `show-${number}` }),
    isGranted && hasQuestion && renderButton("Answer…", showTask, ".primary"),
    isGranted && renderButton(isQueued ? "Drop" : "Stop", stop, ".danger", { name: `stop-${number}` }),
  );
}

function renderAnswerRow({ asker, isGranted }) {
  const canStop = isGranted || asker.id === store.member.id;
  return h(
    "li.busy",
    h("span.task-link", "The AI is answering ", renderMember(asker)),
    canStop && renderButton("Stop", () => runOperation("stop_answers"), ".danger"),
  );
}

const renderRow = (row) => (row.asker ? renderAnswerRow(row) : renderTaskRow(row));

onStatus(({ status, approvalViews, isGranted }) => {
  const approvals = status.running_tasks.filter((task) => task.approval).map(({ number, approval }) => (
    { taskId: number, approval, isCommand: approvalViews[approval.number].body_format === "command" }
  ));
  renderList($("#approvals"), approvals, renderApproval);
  const buildRow = ({ number, text, terminal, question }, isQueued, blocker) => ({
    number,
    text,
    terminal,
    isQueued,
    blocker,
    hasQuestion: !!question,
    isGranted,
  });
  renderList($("#activity"), [
    ...status.running_tasks.map((task) => buildRow(task, false, findBlocker(task, status.terminals))),
    ...status.answering.map((asker, index) => ({ asker, index, isGranted })),
    ...status.queue.map((task) => buildRow(task, true, task.waits_for)),
  ], renderRow);
});

// At phone width the chat may be hidden, and with it the result of a restore.
onEntry(({ event, view }) => event.type === "restored" && $("#chat").hidden && showToast(renderNotice(view)));
