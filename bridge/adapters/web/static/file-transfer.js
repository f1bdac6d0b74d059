// Saves data from the room as a file.

import { sendRequest } from "./connection.js";
import { h } from "./dom.js";

export function saveFile(name, content) {
  // The MIME type is fixed, so that the browser never renders a sandbox file in this origin.
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function downloadOutput(seq) {
  saveFile(`output-${seq}.txt`, await (await sendRequest("GET", "output", { seq })).blob());
}
