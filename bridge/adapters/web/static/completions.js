// Completes commands and member names in the message input.

import { $, h, setChildren } from "./dom.js";
import { store } from "./store.js";

const input = $("#message-input");
const list = $("#completions");

let completions = [];
let selectedIndex = 0;
let isSelectedByUser = false;

export const getAllowedCommands = () =>
  store.commands.filter(({ who }) => ({ anyone: true, granted: store.isGranted, owner: store.isOwner })[who]);

function findCompletions(text) {
  const [, command, argument] = text.match(/^[/!](\w*)(?: +(\S*))?$/) ?? [];
  if (command === undefined) return [];
  const hasPrefix = (word, prefix) => word.toLowerCase().startsWith(prefix.toLowerCase());
  if (argument === undefined) {
    return getAllowedCommands()
      .filter(({ name }) => hasPrefix(name, command))
      .map(({ name, usage, help }) => ({ text: `/${name} `, label: usage, help }));
  }
  const members = store.status?.members.map(({ name }) => name) ?? [];
  const terminals = store.status?.terminals.map(({ name }) => name) ?? [];
  const grantees = ["ai", ...members];
  const names = new Map(
    Object.entries({ grant: grantees, revoke: grantees, uninvite: members, drive: terminals, close: terminals }),
  );
  return (names.get(command) ?? [])
    .filter((name) => hasPrefix(name, argument) && name !== argument)
    .map((name) => ({ text: `/${command} ${name}`, label: name }));
}

function acceptCompletion({ text }) {
  input.value = text;
  input.dispatchEvent(new Event("input"));
}

function showCompletions(candidates, index) {
  [completions, selectedIndex, isSelectedByUser] = [candidates, index ?? 0, index !== undefined];
  const renderOption = (completion, i) => {
    const onmousedown = (event) => (event.preventDefault(), acceptCompletion(completion));
    const properties = { id: `completion-${i}`, role: "option", ariaSelected: i === selectedIndex, onmousedown };
    return h("li", properties, h("code", completion.label), completion.help);
  };
  setChildren(list, completions.map(renderOption)).hidden = !completions.length;
  input.setAttribute("aria-activedescendant", completions.length ? `completion-${selectedIndex}` : "");
  list.children[selectedIndex]?.scrollIntoView({ block: "nearest" });
}

export const hideCompletions = () => showCompletions([]);

/** Returns whether the list of completions consumed `key`. */
export function handleCompletionKey(key) {
  const completion = completions[selectedIndex];
  if (!completion) return false;
  // Enter completes only a command's name. An argument is sent as typed, even if it is a prefix
  // of a member's name, unless the user selected a completion with the arrow keys.
  const typedName = input.value.slice(1).toLowerCase();
  const isComplete = typedName.includes(" ") || store.commands.some(({ name }) => name === typedName);
  if (key === "Tab" || (key === "Enter" && (isSelectedByUser || !isComplete))) acceptCompletion(completion);
  else if (key === "ArrowDown") showCompletions(completions, (selectedIndex + 1) % completions.length);
  else if (key === "ArrowUp") showCompletions(completions, (selectedIndex || completions.length) - 1);
  else if (key === "Escape") hideCompletions();
  else return false;
  return true;
}

input.addEventListener("input", () => showCompletions(findCompletions(input.value)));
input.addEventListener("blur", hideCompletions);
