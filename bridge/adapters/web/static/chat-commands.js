// Sends a typed chat line or command, and displays the reply.

import { getAllowedCommands } from "./completions.js";
import { postJson } from "./connection.js";
import { confirmAction } from "./dialogs.js";
import { h } from "./dom.js";
import { showReply } from "./feed.js";
import { saveFile } from "./file-transfer.js";
import { renderCodeBlock } from "./markdown.js";
import { openMaskedDialog } from "./masked-dialog.js";
import { store } from "./store.js";
import { expectControl } from "./terminal-panel.js";

/** Mirrors `parse_command` in bridge/room/commands.py. Returns `{name, argument}`, or null for chat. */
export function parseCommand(text) {
  const [, prefix, word, argument] = text.trim().match(/^(\/\s*|!)([a-z]+)(?=[\s!]|$)\s*([^]*)/i) ?? [];
  const name = word?.toLowerCase();
  const isCommand = prefix === "!" ? store.commands.some((command) => command.name === name) : !!prefix;
  return isCommand ? { name, argument } : null;
}

/** Whether `text` opens the masked dialog. Such a line may contain the secret value by mistake. */
export function isMaskedCommand(text) {
  const { name, argument } = parseCommand(text) ?? {};
  return name === "redact" || (name === "secret" && !/^remove\s+\S/i.test(argument));
}

async function postLine(text) {
  const reply = await postJson("say", { text });
  if (reply.refused) throw new Error(reply.text);
  return reply;
}

export async function sendLine(text) {
  const { name: commandName, argument } = parseCommand(text) ?? {};
  if (commandName === "uninvite" && store.isOwner && argument.replace(/^@/, "").toLowerCase() === "owner") {
    const question = "Revoke every link of the owner, including this page's? You will need a new link from the host.";
    if (!await confirmAction(question, "Revoke links")) return;
  }
  if (commandName === "help") {
    return showReply(getAllowedCommands().map(({ usage, help }) => h("p.usage", h("code", usage), help)));
  }
  const pendingReply = postLine(text);
  // Keys typed after these commands are not chat, even before the reply arrives.
  if (commandName === "drive") expectControl();
  if (isMaskedCommand(text)) return openMaskedDialog(pendingReply.then(({ prompt }) => prompt));
  const { text: replyText, prompt, link, file } = await pendingReply;
  if (prompt) openMaskedDialog(Promise.resolve(prompt));
  else if (link) showReply([replyText.replace(link, ""), renderCodeBlock(link)]);
  else if (replyText) showReply(replyText);
  if (file) saveFile(file.name, Uint8Array.from(atob(file.data), (byte) => byte.charCodeAt(0)));
}
