// The Room tab: members, scope, notes, secrets and the record. The server checks every permission.

import { signOut } from "./credentials.js";
import { confirmAction, openDialog } from "./dialogs.js";
import { h, renderIfChanged, renderList, renderMember, setChildren } from "./dom.js";
import { saveFile } from "./file-transfer.js";
import { renderCodeBlock } from "./markdown.js";
import { openMaskedDialog } from "./masked-dialog.js";
import { callOperation, renderButton, renderTextForm, runOperation } from "./operations.js";
import { registerPanel } from "./panels.js";
import { onStatus, store } from "./store.js";

const REPORT_FORMATS = { html: "HTML", md: "Markdown", json: "JSON" };
const panel = registerPanel({ id: "room", label: "Room", order: 90 });

/** Adds a section that lists `getItems(status)`. Its `controls` are displayed if `canEdit()`. */
function addSection({ id, title, description, getItems = () => [], renderItem, controls, canEdit = () => true }) {
  const [list, footer] = [h("ul.rows", { id }), h("div.actions", controls)];
  const section = h("section", { id: `${id}-section` }, h("h2", title), h("p.muted", description), list, footer);
  panel.element.append(section);
  onStatus(({ status }) => {
    const isEditable = canEdit();
    renderList(
      list,
      getItems(status).map((item) => [item, isEditable]),
      ([item]) => h("li", renderItem(item, isEditable)),
    );
    footer.hidden = !isEditable;
  });
  return section;
}

const renderRemoveButton = (subject, action) =>
  renderButton("Remove", action, ".subtle", { ariaLabel: `Remove ${subject}` });

async function inviteMember(name) {
  const reply = await runOperation("invite_member", { name });
  const warning = h("p", `Send it to ${name} alone: whoever holds it is that member. It is shown only once.`);
  return reply && openDialog(`Link for ${name}`, [warning, renderCodeBlock(reply.value)]);
}

function renderMemberControls({ id, name, granted }) {
  const toggleGrant = () => runOperation("set_granted", { member: id, granted: !granted });
  const reissue = async () =>
    (await confirmAction(`The current link of ${name} will stop working.`, "Make a new link")) && inviteMember(name);
  const remove = async () =>
    (await confirmAction(`${name} loses their link and rights, and their tasks stop.`, "Remove member")) &&
    runOperation("uninvite_member", { member: id });
  return h(
    "div.actions",
    id.startsWith("web:") && renderButton("New link", reissue, ".subtle"),
    renderRemoveButton(name, remove),
    renderButton(granted ? "Revoke" : "Grant", toggleGrant, "", { name: `grant-${id}` }),
  );
}

addSection({
  id: "members",
  title: "Members",
  description: "A guest watches, chats and asks. A granted member also gives tasks, drives and moves files.",
  getItems: (status) => status.members,
  renderItem(member, isEditable) {
    const role = member.owner ? "all rights" : member.granted ? "granted" : "guest";
    const presence = h(member.present ? "i.presence.present" : "i.presence", {
      role: "img",
      ariaLabel: member.present ? "Here now" : "Away",
    });
    return [
      h(
        "div",
        presence,
        renderMember(member),
        h("span.muted", member.id === store.member.id ? ` you · ${role}` : ` ${role}`),
      ),
      isEditable && !member.owner && renderMemberControls(member),
    ];
  },
  controls: renderTextForm({ label: "Name of a new member", action: "Invite", submit: inviteMember }),
  canEdit: () => store.isOwner,
});

const scopeNotes = addSection({
  id: "scope",
  title: "Scope",
  description: "The sandbox reaches only these targets, or no network at all. A leading ! excludes a target.",
  getItems: (status) => status.scope,
  renderItem: (target, isEditable) => [
    h("div", h("code", target)),
    isEditable && renderRemoveButton(target, () => runOperation("remove_scope_targets", { targets: [target] })),
  ],
  controls: renderTextForm({
    label: "Targets to add",
    placeholder: "Host, CIDR, host:port",
    action: "Add to scope",
    submit: (text) => runOperation("add_scope_targets", { targets: [text] }),
  }),
  canEdit: () => store.isOwner,
}).appendChild(h("p.muted"));

addSection({
  id: "notes",
  title: "Notes",
  description: "Facts and instructions that every task is given.",
  getItems: (status) => status.room_notes,
  renderItem: ({ number, by, text }, isEditable) => [
    h("div", text, " ", h("span.muted", "· ", renderMember(by))),
    isEditable && renderRemoveButton(`note ${number}`, () => runOperation("remove_note", { number })),
  ],
  controls: renderTextForm({
    label: "New note",
    action: "Add note",
    submit: (text) => runOperation("add_note", { text }),
  }),
  canEdit: () => store.isGranted,
});

function promptForValue(operation, parameters) {
  openMaskedDialog(callOperation(operation, parameters).then(({ value }) => value));
  return true;
}

addSection({
  id: "secrets",
  title: "Secrets",
  description: "Commands read a secret as $NAME. The AI, the members and the log never see its value.",
  getItems: (status) => status.secret_names,
  renderItem: (name, isEditable) => [
    h("div", h("code", `$${name}`)),
    isEditable && renderRemoveButton(name, () => runOperation("remove_secret", { name })),
  ],
  controls: [
    renderTextForm({
      label: "Name of a secret",
      placeholder: "Name of a secret",
      action: "Set value…",
      submit: (name) => promptForValue("prompt_for_secret", { name }),
    }),
    renderButton("Redact a text…", () => promptForValue("prompt_for_redaction")),
  ],
  canEdit: () => store.isOwner,
});

async function downloadRecord(format) {
  const reply = await runOperation("build_report", { format });
  if (reply) saveFile(`codriver-${store.status.room}.${format}`, reply.value);
}

addSection({
  id: "record",
  title: "Audit report",
  description: "Every task, command and permission change. The owner and granted members can download it.",
  controls: Object.entries(REPORT_FORMATS).map(([format, label]) => renderButton(label, () => downloadRecord(format))),
  canEdit: () => store.isGranted,
});

addSection({
  id: "sandbox",
  title: "Sandbox",
  getItems: ({ model, image, system }) => Object.entries({ Model: model, Image: image, System: system }),
  renderItem: ([name, value]) => [h("span.muted", name), h("div", value)],
});

const notificationControl = h("span");

function updateNotificationControl() {
  const permission = globalThis.Notification?.permission ?? "denied";
  const requestPermission = () => Notification.requestPermission().then(updateNotificationControl);
  renderIfChanged(
    notificationControl,
    permission,
    () =>
      permission === "default"
        ? renderButton("Notify me when something waits", requestPermission)
        : h("span.muted", permission === "granted" ? "Notifications are on." : "The browser blocks notifications."),
  );
}

async function confirmSignOut() {
  if (await confirmAction("You will need your link to open the room here again.", "Sign out")) signOut();
}

addSection({
  id: "browser",
  title: "This browser",
  description: "It remembers your link, so this address works as a bookmark.",
  controls: [notificationControl, renderButton("Sign out…", confirmSignOut)],
});

updateNotificationControl();
onStatus(({ status }) => setChildren(scopeNotes, status.notes.join(" ")));
