// The first steps, displayed until the room has a task or a message.

import { setMode } from "./composer.js";
import { $, h, renderIfChanged } from "./dom.js";
import { renderButton, runOperation } from "./operations.js";
import { showPanel } from "./panels.js";
import { onStatus } from "./store.js";

function renderStep(title, description, action, isDone = false) {
  return h(isDone ? "li.done" : "li", renderButton([h("b", title), description], action));
}

function focusRoomField(selector) {
  showPanel("room");
  $(selector).focus();
}

onStatus(({ status: { ai, scope, members }, isOwner, isGranted }) => {
  const progress = [ai !== "off", scope.length > 0, members.length > 1];
  const [isAiGranted, hasScope, hasTeam] = progress;
  renderIfChanged($("#welcome"), [progress, isGranted], () => [
    h("h2", "Give the AI a job, and watch it work"),
    h("p", "It gets the terminals in this room's sandbox, and nothing else."),
    h(
      "ol",
      isOwner && [
        renderStep(
          "Let the AI drive",
          "You approve each command before it runs.",
          () => runOperation("set_ai_mode", { mode: "ask" }),
          isAiGranted,
        ),
        renderStep(
          "Set the scope",
          "The sandbox reaches only the hosts that you list.",
          () => focusRoomField("#scope-section input"),
          hasScope,
        ),
        renderStep(
          "Invite your team",
          "Each person gets their own link.",
          () => focusRoomField("#members-section input"),
          hasTeam,
        ),
      ],
      isGranted
        ? renderStep("Give it a task", "Add a check, and the verdict rests on that command.", () => setMode("task"))
        : renderStep("Ask it a question", "To give tasks, you need a grant from the owner.", () => setMode("question")),
    ),
  ]);
  $("#welcome").hidden = false;
});
