// The section of a task's card that lists what it added, changed and deleted, with diffs.

import { getJson } from "../connection.js";
import { h } from "../dom.js";
import { renderButton } from "../operations.js";
import { onEntry, store } from "../store.js";
import { addCardSection } from "../task-card.js";
import { downloadResponse, getRelativePath, loadInto, renderLazyDetails, WORKSPACE } from "./shared.js";

const KINDS = ["added", "changed", "deleted"];
const LINE_CLASSES = { "+": ".added", "-": ".deleted", "@": ".hunk" };
// A longer list starts collapsed.
const MAX_OPEN_COUNT = 5;

function renderDiff({ lines, note }) {
  const renderLine = (line) => h(`div${LINE_CLASSES[line[0]] ?? ""}`, line);
  return [note && h("p.muted", note), lines.length && h("pre.diff-lines", { tabIndex: 0 }, lines.map(renderLine))];
}

function renderChange(taskId, snapshotId, { path, kind }) {
  const summary = [h(`span.kind.${kind}`, kind), h("code", getRelativePath(path))];
  if (!store.isGranted) return h("div.change", summary);
  const download = () => downloadResponse(path.endsWith("/") ? "directory" : "file", { path });
  const canDownload = kind !== "deleted" && path.startsWith(`${WORKSPACE}/`);
  return renderLazyDetails(
    ".change",
    summary,
    () => getJson("diff", { task: taskId, after: snapshotId, path }),
    (diff) => [renderDiff(diff), canDownload && renderButton("Download it as it is now", download, ".subtle")],
  );
}

function renderCheckpoint(taskId, { mark, changes, change_count: changeCount }) {
  const groups = Object.groupBy(changes, ({ kind }) => kind);
  const counts = KINDS.filter((kind) => groups[kind]).map((kind) => `${groups[kind].length} ${kind}`);
  if (changeCount > changes.length) counts.push(`${changeCount - changes.length} more not listed`);
  return h(
    "details",
    { open: changeCount <= MAX_OPEN_COUNT },
    h("summary", `Files: ${counts.join(", ")}`),
    changes.map((change) => renderChange(taskId, mark, change)),
  );
}

/** `paths` is the verdict's own list, for a task that has no checkpoints. */
function renderPaths(paths) {
  const rows = paths.slice(0, 200).map((path) => h("div.change", h("code", getRelativePath(path))));
  return paths.length && h("details", h("summary", `Files touched: ${paths.length}`), rows);
}

addCardSection(({ taskId, result }) => {
  return result.steps.length ? loadChanges(h("div.changes", { taskId, paths: result.changed })) : null;
});

function loadChanges(section) {
  const { taskId, paths } = section;
  const render = (events) => events.length ? events.map((it) => renderCheckpoint(taskId, it)) : renderPaths(paths);
  loadInto(section, getJson("changes", { task: taskId }), render);
  return section;
}

onEntry(({ task, event }) => {
  if (event.type !== "checkpointed" || !event.change_count) return;
  for (const section of document.querySelectorAll(".changes")) {
    // A continued task has a checkpoint for each run. Parallel tasks share those of the first.
    if (section.taskId === task || (section.taskId > task && !section.querySelector(".kind"))) loadChanges(section);
  }
});
