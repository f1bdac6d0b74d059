// Renders an EventView. The server words each event, in bridge/views/event_view.py.

import { formatCount, h, renderMember, renderTime } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const MAX_LISTED_PATHS = 200;

function renderValue(value, tag) {
  if (!value) return null;
  return value.id ? renderMember(value) : h(tag, [value].flat().join(", "));
}

export function renderSentence({ actor, action, subject, suffix }) {
  return [renderValue(actor, "span"), actor && " ", action, subject && " ", renderValue(subject, "code"), suffix];
}

export function renderMessage(view, timestamp) {
  const author = view.actor.id ? renderMember(view.actor) : h("b.ai", view.actor);
  const action = (view.subject || view.action !== "said") && h("span", renderSentence({ ...view, actor: "" }));
  return h("div.message", h("div.header", author, action, renderTime(timestamp)), renderMarkdown(view.body ?? ""));
}

/** Renders an entry that belongs to no task. Returns null for one that the page omits. */
export function renderRoomEntry({ seq, at, event, view }) {
  if (!view || view.category === "audit") return null;
  const element = view.category === "message"
    ? renderMessage(view, at)
    : h(`div.event.${event.type}`, h("div", renderNotice(view), view.hint && h("div", view.hint)), renderTime(at));
  element.dataset.seq = seq;
  return element;
}

/** Renders any view, so a new event type needs no code in the page. */
export function renderNotice(view) {
  const { body, body_format: format = "text", status, output, changed_paths: paths } = view;
  if (format === "command" && status) return [h("span", renderSentence(view)), renderCall(view)];
  const sentence = [renderSentence(view), status && ` (${status})`, format === "text" && body && `: ${body}`];
  const details = [format !== "text" && body, output, paths && formatPaths(paths)].filter(Boolean);
  if (!details.length) return sentence;
  const summary = h("summary", sentence, paths && `: ${formatCount(paths.length, "path")}`);
  return h("details.annotation", summary, details.map((text) => h("pre", { tabIndex: 0 }, text)));
}

/** A view without a `status` is a call that is still running. */
export function renderCall({ subject, body, body_format: format, status, is_failure, output = "" }) {
  const isCommand = format === "command";
  const lineCount = isCommand && output.trim() && output.trimEnd().split("\n").length;
  const statusClass = status ? (is_failure ? "failure" : "success") : "busy";
  return h(
    "details.step",
    h(
      "summary",
      h("code", isCommand ? [h("i", "$ "), body] : subject),
      lineCount && h("span.line-count", formatCount(lineCount, "line")),
      h(`span.status.${statusClass}`, status ?? "running"),
    ),
    !isCommand && body && h("pre.content", { tabIndex: 0 }, body),
    h("pre.output", { tabIndex: 0 }, output.trimEnd()),
  );
}

/** Renders an approval request's command, or its diff with coloured lines. */
export function renderPreview({ preview }, isCommand) {
  const getClass = (line) => (isCommand ? "" : ({ "+": ".added", "-": ".removed" }[line[0]] ?? ""));
  const lines = preview.trimEnd().split("\n");
  return h("pre.call-preview", { tabIndex: 0 }, lines.map((line) => h(`span${getClass(line)}`, `${line}\n`)));
}

function formatPaths(paths) {
  const omittedCount = paths.length - MAX_LISTED_PATHS;
  return paths.slice(0, MAX_LISTED_PATHS).join("\n") + (omittedCount > 0 ? `\nand ${omittedCount} more` : "");
}
