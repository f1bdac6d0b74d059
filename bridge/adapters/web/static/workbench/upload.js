// Uploads files and directories, with their progress.

import { AUTHORIZATION } from "../connection.js";
import { h } from "../dom.js";
import { renderButton } from "../operations.js";
import { store } from "../store.js";
import { reportErrors, showToast } from "../toast.js";
import { formatSize } from "./shared.js";

// The server's limit. A browser may report its early refusal of a body as a network error.
const MAX_UPLOAD_BYTES = 100 * 1024 * 1024;

export const progressList = h("ul.uploads");

export function renderUploadButton(label, properties, getDirectory) {
  const input = h("input", { type: "file", hidden: true, ...properties });
  input.onchange = () => {
    const items = [...input.files].map((file) => ({ path: file.webkitRelativePath || file.name, file }));
    reportErrors(uploadItems(items, getDirectory()));
    input.value = "";
  };
  return [input, renderButton(label, () => input.click())];
}

export function uploadDroppedItems(transferItems, directory) {
  // The browser empties `transferItems` when the event handler returns.
  const pending = [...transferItems].filter(({ kind }) => kind === "file").map((item) => {
    const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
    return entry?.isDirectory ? listEntry(entry) : { path: file.name, file };
  });
  reportErrors(Promise.all(pending).then((items) => uploadItems(items.flat(), directory)));
}

/** Resolves to the items of a FileSystemEntry. A directory's item has no `file`. */
async function listEntry(entry) {
  const path = entry.fullPath.slice(1);
  if (entry.isFile) return [{ path, file: await new Promise(entry.file.bind(entry)) }];
  const [reader, items] = [entry.createReader(), [{ path: `${path}/` }]];
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length;) {
    for (const child of batch) items.push(...await listEntry(child));
  }
  return items;
}

/** Sends one request for each top-level file or directory. A failure does not stop the others. */
async function uploadItems(items, directory) {
  if (!store.isGranted) throw new Error("Only the owner and granted members may upload files.");
  const errors = [];
  for (const [name, group] of Map.groupBy(items, ({ path }) => path.split("/")[0])) {
    await uploadGroup(name, group, `${directory}/${name}`).catch((error) => errors.push(`${name}: ${error.message}`));
  }
  if (errors.length) throw new Error(errors.join("\n"));
  if (items.length) showToast(`Uploaded to ${directory}.`);
}

async function uploadGroup(name, group, path) {
  const contents = group.flatMap(({ file }) => file ?? []);
  const size = contents.reduce((total, file) => total + file.size, 0);
  if (size > MAX_UPLOAD_BYTES) {
    throw new Error(`An upload may hold ${formatSize(MAX_UPLOAD_BYTES)}. Use \`codriver sandbox cp\`.`);
  }
  const listing = group.map(({ path, file }) => ({ path: path.slice(name.length + 1), size: file?.size }));
  const isFile = group[0].path === name;
  const header = isFile ? "" : `${JSON.stringify(listing.filter(({ path }) => path))}\n`;
  const progress = h("progress", { ariaLabel: `Uploading ${name}`, value: 0 });
  const row = progressList.appendChild(h("li", h("code", name), progress, h("span.muted", formatSize(size))));
  try {
    await sendWithProgress(isFile ? "file" : "directory", path, new Blob([header, ...contents]), progress);
  } finally {
    row.remove();
  }
}

/** `fetch` reports no upload progress. */
function sendWithProgress(endpoint, path, body, progress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", `api/${endpoint}?${new URLSearchParams({ path })}`);
    request.setRequestHeader("Authorization", AUTHORIZATION);
    request.upload.onprogress = ({ loaded, total }) => progress.value = loaded / (total || 1);
    request.onload = () => request.status === 200 ? resolve() : reject(new Error(request.responseText.slice(0, 500)));
    request.onerror = () => reject(new Error("A file could not be read, or the connection was lost."));
    request.send(body);
  });
}
