// The card of one task: its request, its steps as they stream, and its verdicts.

import { getJson } from "./connection.js";
import { h, renderIfChanged, renderMember, renderTime, setChildren } from "./dom.js";
import { renderCall, renderNotice, renderPreview, renderSentence } from "./event-view.js";
import { downloadOutput } from "./file-transfer.js";
import { revealElement } from "./highlight.js";
import { renderMarkdown } from "./markdown.js";
import { renderButton } from "./operations.js";
import { updateTaskControls } from "./task-controls.js";
import { reportErrors } from "./toast.js";
import { renderVerdict } from "./verdict.js";

const MAX_STREAMED_LINES = 6;
const MAX_STREAMED_CHARACTERS = 1000;

const sectionRenderers = [];
const stepActionRenderers = [];

/** `render({taskId, result, seq})` returns a node to display under the verdict, or null. */
export const addCardSection = (render) => sectionRenderers.push(render);
/** `render({taskId, seq, stepNumber})` returns a button for a finished step, or null. Guests see none. */
export const addStepAction = (render) => stepActionRenderers.push(render);

export class TaskCard {
  /** `request` is the task_queued event, if it is known yet. */
  constructor(taskId, request) {
    this.taskId = taskId;
    [this.title, this.state, this.request] = [h("span.title"), h("span.state"), h("div.request")];
    [this.steps, this.sections, this.controls] = [h("div.steps"), h("div.card-sections"), h("div.controls")];
    this.element = h(
      "article.card",
      h("div.header", this.title, this.state),
      this.request,
      this.steps,
      this.sections,
      this.controls,
    );
    this.showRequest(request);
    this.stepElements = [];
    this.lastSeq = 0;
    // Entries that arrive while `loadEntries` waits for the earlier ones.
    this.deferredEntries = null;
  }

  /** Fetches all of the task's entries, for a card whose first entry is not in the feed. */
  loadEntries() {
    this.deferredEntries ??= [];
    setChildren(this.steps, h("p.notice.busy", "Loading the steps…"));
    this.loading = getJson("task", { id: this.taskId }).then(
      (entries) => {
        const { deferredEntries, pendingOutput } = this;
        this.deferredEntries = this.pendingOutput = null;
        setChildren(this.steps);
        for (const entry of [...entries, ...deferredEntries]) this.addEntry(entry);
        if (pendingOutput) this.setLiveOutput(pendingOutput);
      },
      () =>
        setChildren(
          this.steps,
          h("p.notice.warning", "The steps did not load. ", renderButton("Retry", () => this.loadEntries())),
        ),
    );
  }

  addEntry(entry) {
    const { seq, at, event, view } = entry;
    if (this.deferredEntries) return this.deferredEntries.push(entry);
    if (event.type === "model_streamed") return this.appendDraft(event.text);
    if (event.type === "call_streamed") return this.setLiveOutput(this.liveOutput + event.text);
    if (seq <= this.lastSeq) return;
    this.lastSeq = seq;
    if (view) this.draft = this.draft?.remove();
    // A queued task is listed in the task bar instead, so that it cannot displace the running one.
    this.element.hidden = event.type === "task_queued" || (event.type === "task_waiting" && this.element.hidden);
    const element = this.renderEvent(event, view, seq, at);
    if (element) this.steps.appendChild(element).dataset.seq = seq;
    this.updateControls();
  }

  /** Updates the card for `event`, and returns the element to append to its steps, if any. */
  renderEvent(event, view, seq, timestamp) {
    switch (event.type) {
      case "task_queued":
        return this.showRequest(event, timestamp);
      case "task_waiting":
        return this.setState("waiting");
      case "task_started":
        return this.setState("starting");
      case "turn_started":
        return this.setState(view.action);
      case "stop_asked":
        return this.setState("stopping");
      case "task_continued":
        this.ending = null;
        this.setState("queued");
        this.updateSections();
        break;
      case "model_said":
        return event.text.trim() && renderMarkdown(event.text);
      case "call_started":
        this.liveOutput = "";
        this.runningCall = Object.assign(renderCall(view), { open: true, className: "step streaming" });
        return this.runningCall;
      case "call_finished":
        return this.finishCall(event.step, view, seq);
      case "approval_asked":
        this.approvalSummary = h("summary", renderSentence(view));
        return h("details.annotation", this.approvalSummary, renderPreview(event, view.body_format === "command"));
      case "approval_decided":
        if (!this.approvalSummary) break;
        setChildren(this.approvalSummary, renderNotice(view)).classList.toggle("warning", !event.approved);
        return;
      case "question_asked":
        this.removeLastMessage();
        break;
      case "task_ended":
        return this.endTask(event.result, view, seq);
    }
    if (view && view.category !== "audit") {
      return h(`div.notice.${event.type}${view.is_failure ? ".warning" : ""}`, renderNotice(view));
    }
  }

  showRequest(request, timestamp) {
    setChildren(
      this.title,
      h("span.number", `#${this.taskId}`),
      request && renderMember(request.by),
      timestamp && renderTime(timestamp),
    );
    setChildren(
      this.request,
      request?.text,
      request?.checks.map((check) => h("div.check", "check ", h("code", check))),
    );
    this.isExternal = request?.external;
  }

  appendDraft(text) {
    this.draft ??= this.steps.appendChild(h("div.draft"));
    setChildren(this.draft, this.draft.textContent + text);
  }

  setLiveOutput(text) {
    if (this.deferredEntries) this.pendingOutput = text;
    if (!this.runningCall) return;
    this.liveOutput = text.slice(-MAX_STREAMED_CHARACTERS);
    setChildren(
      this.runningCall.querySelector(".output"),
      this.liveOutput.split("\n").slice(-MAX_STREAMED_LINES - 1).join("\n"),
    );
  }

  finishCall(step, view, seq) {
    const call = renderCall(view);
    const stepNumber = this.stepElements.push(call);
    call.querySelector("summary").prepend(h("span.step-number", String(stepNumber)));
    call.classList.toggle("not-run", !!step.not_run);
    if (step.terminal && step.terminal !== "main") call.querySelector(".status").before(h("span.chip", step.terminal));
    const download = step.output_path &&
      renderButton("Download the whole output", () => reportErrors(downloadOutput(seq)), ".subtle");
    const actions = step.not_run
      ? []
      : stepActionRenderers.map((render) => render({ taskId: this.taskId, seq, stepNumber }));
    call.append(h("div.actions", download, actions));
    // Notices that were logged during the call stay below it.
    const placeholder = this.runningCall;
    this.runningCall = null;
    if (!placeholder) return call;
    call.dataset.seq = seq;
    placeholder.replaceWith(call);
  }

  endTask(result, view, seq) {
    this.runningCall?.querySelector(".status").replaceWith(h("span.status.failure", "no exit code"));
    this.runningCall?.classList.remove("streaming");
    this.runningCall = null;
    if (result.answer || result.outcome === "done") this.removeLastMessage();
    const { iterations_used: turnCount, iteration_budget: budget, seconds } = result;
    setChildren(this.state, turnCount && `step ${turnCount}/${budget}`, seconds && ` · ${seconds.toFixed(1)} s`);
    this.state.className = "state";
    this.ending = { result, seq };
    this.updateSections();
    // Step numbers in a result count back from the task's last step.
    const offset = this.stepElements.length - result.steps.length;
    return renderVerdict(result, view, (stepNumber, quote) => this.revealStep(offset + stepNumber, quote));
  }

  /** A question or a verdict repeats the model's last message. */
  removeLastMessage() {
    this.steps.querySelector(":scope > .prose:last-child")?.remove();
  }

  updateSections() {
    const { taskId, ending } = this;
    const renderSections = () => ending && sectionRenderers.map((render) => render({ taskId, ...ending }));
    renderIfChanged(this.sections, ending?.seq ?? 0, renderSections);
  }

  updateControls() {
    if (!this.isExternal) updateTaskControls(this.controls, this.taskId, this.ending?.result);
  }

  revealStep(stepNumber, quote) {
    revealElement(this.stepElements[stepNumber - 1] ?? this.element, quote);
  }

  /** Shows the latest steps, and focuses the field for steering or answering. */
  revealEnd() {
    revealElement(this.element);
    this.element.scrollIntoView({ block: "end" });
    this.controls.querySelector("input")?.focus();
  }

  setState(text) {
    setChildren(this.state, text).className = "state busy";
  }
}
