// The page's header: who is present, the scope, the AI's grant and the connection's state.

import { $, formatCount, h, renderIfChanged, renderMember, setChildren } from "./dom.js";
import { renderButton, runOperation } from "./operations.js";
import { showPanel } from "./panels.js";
import { onStatus } from "./store.js";

const AI_MODE_LABELS = { off: "Off", ask: "Ask first", auto: "Granted" };
const MAX_LISTED_MEMBERS = 4;

function renderModeButton(mode, currentMode) {
  const properties = { name: mode, ariaPressed: mode === currentMode };
  return renderButton(AI_MODE_LABELS[mode], () => runOperation("set_ai_mode", { mode }), "", properties);
}

onStatus(({ status: { room, ai, members, scope }, isOwner, isGranted, isOnline }) => {
  document.body.classList.toggle("granted", isGranted);
  $("#offline").hidden = isOnline;
  setChildren($("#room-name"), room);
  renderIfChanged($("#ai"), [ai, isOwner], () => [
    h("b", "AI"),
    isOwner ? Object.keys(AI_MODE_LABELS).map((mode) => renderModeButton(mode, ai)) : h("span", AI_MODE_LABELS[ai]),
  ]);
  const present = members.filter((member) => member.present);
  renderIfChanged(
    $("#presence"),
    present,
    () => present.length > MAX_LISTED_MEMBERS ? `${present.length} here` : present.map(renderMember),
  );
  const allowed = scope.filter((target) => !target.startsWith("!"));
  setChildren(
    $("#scope-summary"),
    "Scope: ",
    scope.length > 1 && allowed.length ? formatCount(scope.length, "rule") : allowed[0] ?? "no network",
  );
  $("#presence").hidden = $("#scope-summary").hidden = false;
});

$("#presence").onclick = $("#scope-summary").onclick = () => showPanel("room");
