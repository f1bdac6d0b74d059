// The Timeline panel: the checkpoints with their times. The owner restores one from here.

import { getJson } from "../connection.js";
import { confirmAction } from "../dialogs.js";
import { h, renderTime, setChildren } from "../dom.js";
import { jumpToTask } from "../navigation.js";
import { renderButton, renderTextForm, runOperation } from "../operations.js";
import { registerPanel } from "../panels.js";
import { onEntry, onReset, store } from "../store.js";
import { undoTask } from "../task-controls.js";
import { loadInto, renderInBatches } from "./shared.js";

const content = h("div");
const saveForm = renderTextForm({
  label: "Snapshot name",
  action: "Save snapshot",
  submit: (name) => runOperation("save_snapshot", { name }),
});
const panel = registerPanel({
  id: "timeline",
  label: "Timeline",
  order: 40,
  onShow: refresh,
  isAllowed: ({ isGranted }) => isGranted,
});

function refresh() {
  if (!panel.isVisible || !store.isGranted) return;
  saveForm.hidden = !store.isOwner;
  loadInto(content, getJson("timeline"), (points) => {
    const list = h("ol.timeline");
    if (!points.length) return h("p.muted", "A checkpoint of the files is taken before and after each task.");
    return [list, renderInBatches(list, points, renderPoint)];
  });
}

async function loadSnapshot(name, description) {
  const question = `Restore ${description}? The current files are checkpointed first.`;
  if (await confirmAction(question, "Restore")) await runOperation("load_snapshot", { name });
}

async function dropSnapshot(name) {
  if (await confirmAction(`Delete the snapshot ${name} permanently?`, "Delete")) {
    await runOperation("drop_snapshot", { name });
  }
}

function renderActions({ kind, label, snapshot, task_id: taskId, has_effect: hasEffect }) {
  if (!hasEffect) return h("span.muted", "changed no file");
  if (!snapshot) return h("span.muted", "no longer stored");
  if (!store.isOwner) return null;
  if (kind === "snapshot") {
    return [
      renderButton("Restore", () => loadSnapshot(snapshot, `the snapshot ${label}`), "", { focusKey: label }),
      renderButton("Delete", () => dropSnapshot(label), ".subtle"),
    ];
  }
  const restore = () => kind === "task" ? undoTask(taskId) : loadSnapshot(snapshot, "the files of that moment");
  return renderButton("Go back to before", restore, "", { ariaLabel: `Go back to before ${label}`, focusKey: label });
}

function renderPoint(point) {
  const { kind, label, at, task_id: taskId, text } = point;
  const title = taskId
    ? [renderButton(label, () => jumpToTask(taskId), ".link"), kind === "task" ? " " : " (continued) ", text]
    : [kind === "snapshot" ? "Snapshot " : "Restored files: ", h("b", label)];
  return h("li", at ? renderTime(at) : h("span"), h("span", title), h("span.row-actions", renderActions(point)));
}

setChildren(panel.element, saveForm, content);
onReset(refresh);
onEntry(({ event }) => ["checkpointed", "restored", "saved", "noted"].includes(event.type) && refresh());
