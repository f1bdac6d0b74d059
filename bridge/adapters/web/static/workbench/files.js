// The Files panel: browses and previews the workspace.

import { getJson } from "../connection.js";
import { formatCount, h, renderTime, setChildren } from "../dom.js";
import { renderButton } from "../operations.js";
import { registerPanel, showPanel } from "../panels.js";
import { onEntry, onReset, store } from "../store.js";
import { downloadResponse, formatSize, loadInto, renderInBatches, WORKSPACE } from "./shared.js";
import { progressList, renderUploadButton, uploadDroppedItems } from "./upload.js";

const CHANGE_EVENTS = ["call_finished", "checkpointed", "ran", "restored", "file_moved", "secret_changed"];
const REFRESH_DELAY_MS = 200;

let directory = WORKSPACE;
// The name of the previewed file in `directory`, or null.
let fileName = null;
let refreshTimer;

const breadcrumbs = h("div.breadcrumbs", { role: "navigation", ariaLabel: "Path", tabIndex: -1 });
const content = h("div.file-content");
const filter = h("input", { type: "search", ariaLabel: "Filter by name", placeholder: "Filter by name" });
const panel = registerPanel({
  id: "files",
  label: "Files",
  order: 20,
  onShow: refresh,
  isAllowed: ({ isGranted }) => isGranted,
});

function openPath(newDirectory, newFileName = null) {
  if (newDirectory !== directory) filter.value = "";
  [directory, fileName] = [newDirectory, newFileName];
  setChildren(content);
  refresh();
  breadcrumbs.focus();
}

const getPath = () => fileName ? `${directory}/${fileName}` : directory;

function refresh() {
  if (!panel.isVisible || !store.isGranted) return;
  const names = directory.split("/").slice(1);
  const renderCrumb = (name, index) => [
    "/",
    renderButton(name, () => openPath(`/${names.slice(0, index + 1).join("/")}`), ".link"),
  ];
  setChildren(breadcrumbs, names.map(renderCrumb), fileName && ["/", h("b", fileName)]);
  filter.hidden = Boolean(fileName);
  if (fileName) loadInto(content, getJson("preview", { path: getPath() }), renderPreview);
  else loadInto(content, getJson("files", { path: directory }), renderListing);
}

function renderListing({ entries, is_truncated: isTruncated }) {
  const list = h("div");
  filter.oninput = () => {
    const text = filter.value.toLowerCase();
    const matches = entries.filter(({ name }) => name.toLowerCase().includes(text));
    const rows = h("ul.file-rows");
    const count = formatCount(matches.length, "item") + (isTruncated ? "; the directory holds more" : "");
    const summary = entries.length ? count : "This directory is empty. Drop files or a directory here to upload them.";
    setChildren(list, rows, renderInBatches(rows, matches, renderRow), h("p.muted", summary));
  };
  filter.oninput();
  return list;
}

function renderRow({ name, type, size, modified, link_target: linkTarget }) {
  const isDirectory = type === "directory";
  const open = () => isDirectory ? openPath(`${directory}/${name}`) : openPath(directory, name);
  const label = isDirectory ? `${name}/` : name;
  const button = type === "other" ? h("code", name) : renderButton(label, open, ".link", { focusKey: name });
  return h(
    `li.${type}-row`,
    h("span", button, linkTarget && h("span.muted", ` → ${linkTarget}`)),
    h("span.muted", type === "file" && !linkTarget && formatSize(size)),
    renderTime(modified),
  );
}

function renderPreview({ text, image, is_truncated: isTruncated }) {
  if (image) return renderImage(image);
  if (text === null) return h("p.muted", "This file has no preview. Download it instead.");
  return [
    isTruncated && h("p.muted", "Only the start of the file is shown. Download it for the rest."),
    text ? h("pre.preview", text.replaceAll("\r\n", "\n")) : h("p.muted", "This file is empty."),
  ];
}

/** Draws only the decoded pixels, so the file never gets a URL in this origin. */
function renderImage(base64) {
  const canvas = h("canvas.preview", { role: "img", ariaLabel: fileName });
  createImageBitmap(new Blob([Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0))])).then(
    (bitmap) => {
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
      canvas.getContext("2d").drawImage(bitmap, 0, 0);
    },
    () => canvas.replaceWith(h("p.muted", "This image cannot be decoded.")),
  );
  return canvas;
}

const toolbar = h(
  "div.toolbar",
  filter,
  renderButton("Download", () => downloadResponse(fileName ? "file" : "directory", { path: getPath() })),
  renderUploadButton("Upload files", { multiple: true }, () => directory),
  renderUploadButton("Upload directory", { webkitdirectory: true }, () => directory),
  renderButton("Refresh", refresh, ".subtle"),
);
setChildren(panel.element, breadcrumbs, toolbar, progressList, content);

onReset(refresh);
onEntry(({ event }) => {
  if (!CHANGE_EVENTS.includes(event.type) || event.direction === "download") return;
  // The scroll position in a preview or a long listing is kept.
  if (event.type !== "secret_changed" && (fileName || panel.element.scrollTop)) return;
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(refresh, REFRESH_DELAY_MS);
});

addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (!panel.isVisible) [directory, fileName] = [WORKSPACE, null];
  uploadDroppedItems(event.dataTransfer.items, directory);
  if (store.isGranted) showPanel("files");
});
