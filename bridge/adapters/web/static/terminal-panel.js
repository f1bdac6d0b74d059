// The Terminal tab: a tab for each named terminal, and the controls for driving the selected one.

import { sendKeys } from "./connection.js";
import { confirmAction, openDialog } from "./dialogs.js";
import { $, h, renderIfChanged, renderMember, setChildren } from "./dom.js";
import { showPrompt } from "./input-prompt.js";
import { renderButton, renderTextForm, runOperation } from "./operations.js";
import { enableTabKeys, registerPanel, showPanel } from "./panels.js";
import { onStatus, store } from "./store.js";
import { claimSize, focusTerminal, showTerminal } from "./terminal.js";

const TOUCH_KEYS = { Esc: "\x1b", Tab: "\t", "Ctrl-C": "\x03", "Ctrl-D": "\x04" };
const panel = registerPanel({ id: "terminal", label: "Terminal", order: 10, element: $("#terminal") });

// The terminal that this member drove at the last update, and whether it had a prompt.
let previous = { drivenName: undefined, hasInput: false };
// This tab asked for the keyboard, so its pane sets the terminal's size.
let isExpectingControl = false;

export function selectTerminal(name) {
  sessionStorage.terminal = name;
  updatePanel();
}

/** Moves the focus to the terminal before the room has answered a request to drive. */
export function expectControl() {
  isExpectingControl = true;
  showPanel("terminal");
  focusTerminal();
}

function acquireControl(terminal) {
  expectControl();
  return runOperation("acquire_control", { terminal });
}

function focusChat() {
  showPanel("chat");
  $("#message-input").focus();
}

const findTask = ({ name }) => store.status.running_tasks.find((task) => task.terminal === name);
const isWaiting = ({ input, waiting }) => !!input || waiting;

function renderTab(terminal, isSelected) {
  const { name, driver, command } = terminal;
  const properties = {
    role: "tab",
    name,
    ariaSelected: isSelected,
    tabIndex: isSelected ? 0 : -1,
    title: command ?? "",
  };
  const label = [
    name,
    driver ? renderMember(driver) : (command || findTask(terminal)) && h("span.muted", "AI"),
    isWaiting(terminal) && h("span.tab-badge", "waits"),
  ];
  return renderButton(label, () => selectTerminal(name), "", properties);
}

function renderDriverLabel(terminal, isDriving) {
  const { driver, command } = terminal;
  if (isDriving) return [h("b", "You have the keyboard."), h("span.hint", " Ctrl-] moves to the chat.")];
  if (driver) return [renderMember(driver), " has the keyboard"];
  if (command) return [isWaiting(terminal) ? "Waits for input: " : "Running: ", h("code", command)];
  return findTask(terminal) ? "The AI is driving" : "Nobody is driving";
}

function renderActions({ name, driver }, isDriving) {
  const { isOwner, isGranted, status } = store;
  const release = () => {
    if (isDriving && $("#message-input").checkVisibility()) focusChat();
    return runOperation("release_control", { terminal: name });
  };
  const close = async () =>
    (await confirmAction(`The programs that run in ${name} will be stopped.`, "Close terminal")) &&
    runOperation("close_terminal", { terminal: name });
  return [
    isOwner && status.can_undo && !driver &&
    renderButton(status.undo_action === "redo" ? "Redo" : "Undo", () => runOperation("undo_change"), ".subtle", {
      name: "undo",
    }),
    isGranted && name !== "main" && (!driver || isDriving || isOwner) && renderButton("Close", close, ".subtle"),
    isGranted && !driver && renderButton("Drive", () => acquireControl(name)),
    driver && (isDriving || isOwner) && renderButton("Release", release, isDriving ? ".primary" : ""),
  ];
}

function updatePanel() {
  const { status: { terminals, can_undo, undo_action }, member, isGranted, isOnline } = store;
  const driven = terminals.find(({ driver }) => driver?.id === member.id);
  const prompted = isGranted ? terminals.find(({ input, driver }) => input && !driver) : undefined;
  const hasStartedDriving = driven && driven.name !== previous.drivenName;
  // A driver who loses the keyboard might still be typing, so the focus stays in the terminal.
  const shouldTakeFocus = hasStartedDriving || (driven?.input && !previous.hasInput);
  previous = { drivenName: driven?.name, hasInput: !!driven?.input };
  const isRequester = prompted && findTask(prompted)?.by.id === member.id;
  if (showPrompt(prompted?.input ?? null, { isRequester, isDriving: !!driven })) {
    sessionStorage.terminal = prompted.name;
  }
  if (shouldTakeFocus) {
    sessionStorage.terminal = driven.name;
    showPanel("terminal");
  }

  const selected = terminals.find(({ name }) => name === sessionStorage.terminal) ?? terminals[0];
  const isDriving = selected === driven;
  $("#terminal").classList.toggle("driving", isDriving);
  $("#new-terminal").hidden = !isGranted;
  panel.setBadge(prompted && "waits");
  renderIfChanged(
    $("#terminal-tabs"),
    [terminals, terminals.map((terminal) => !!findTask(terminal)), selected.name],
    () => terminals.map((terminal) => renderTab(terminal, terminal === selected)),
  );
  setChildren($("#driver"), renderDriverLabel(selected, isDriving));
  renderIfChanged(
    $("#terminal-actions"),
    [selected.name, selected.driver, isGranted, can_undo, undo_action],
    () => renderActions(selected, isDriving),
  );
  showTerminal(selected, isDriving && isOnline);
  if (hasStartedDriving && isExpectingControl) claimSize();
  if (hasStartedDriving) isExpectingControl = false;
  if (shouldTakeFocus) focusTerminal();
}

$("#new-terminal").onclick = () => {
  const submit = (name) => (dialog.close(), acquireControl(name));
  const form = renderTextForm({ label: "Name of the terminal", action: "Open and drive", classes: ".primary", submit });
  const dialog = openDialog("New terminal", form);
  form.querySelector("input").focus();
};

setChildren(
  $("#touch-keys"),
  Object.entries(TOUCH_KEYS).map(([label, key]) =>
    h("button", { onclick: () => (sendKeys(new TextEncoder().encode(key)), focusTerminal()) }, label)
  ),
);

addEventListener("keydown", ({ ctrlKey, key }) => {
  if (!ctrlKey || key !== "]") return;
  if ($("#terminal").contains(document.activeElement)) return focusChat();
  showPanel("terminal");
  if ($("#input-prompt").hidden) focusTerminal();
  else $("#input-prompt input").focus();
});

enableTabKeys($("#terminal-tabs"));
onStatus(updatePanel);
