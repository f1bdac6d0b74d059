// The dialog in which a member adds or edits a finding.

import { getJson, postJson } from "../connection.js";
import { h, setChildren } from "../dom.js";
import { renderButton } from "../operations.js";
import { createSearchBox } from "./search.js";
import { loadInto } from "./shared.js";

const SEVERITIES = ["critical", "high", "medium", "low", "info"];

export const describeStep = ({ task, view }) =>
  `${task ? `#${task} ` : ""}${view.body_format === "command" ? view.body : view.subject}`;

/** `finding` holds the initial values. With `number` and `revision`, it edits that finding. */
export function openFindingEditor(finding = {}, { number, revision } = {}) {
  const evidence = new Set(finding.evidence);
  const [evidenceList, errorText] = [h("ul.cited-steps"), h("p.load-error", { role: "alert" })];
  const renderField = (label, tag, name, properties, options) => {
    const field = h(tag, { name, ...properties }, options);
    field.value = finding[name] ?? (options ? "medium" : "");
    return h("label", h("span", label), field);
  };

  function showEvidence() {
    const renderStep = (step) => {
      const remove = () => evidence.delete(step.seq) && showEvidence();
      return h("li", h("code", describeStep(step)), renderButton("Remove", remove, ".subtle"));
    };
    const steps = Promise.all([...evidence].map((seq) => getJson("evidence", { seq })));
    loadInto(evidenceList, steps, (list) => list.map(renderStep));
  }

  async function submitFinding(event) {
    event.preventDefault();
    const draft = { ...Object.fromEntries(new FormData(form)), evidence: [...evidence], revision };
    saveButton.disabled = true;
    try {
      await postJson(number ? `findings/${number}` : "findings", draft);
      dialog.close();
    } catch (error) {
      setChildren(errorText, error.message);
    }
    saveButton.disabled = false;
  }

  const onSelect = ({ seq }) => {
    evidence.add(seq);
    setChildren(errorText);
    showEvidence();
  };
  const picker = createSearchBox({ label: "Find a step, then select it", stepsOnly: true, onSelect });
  const title = number ? `Edit finding ${number}` : "Add a finding";
  const saveButton = h("button.primary", "Save");
  const form = h(
    "form",
    { onsubmit: submitFinding },
    h("h2", title),
    renderField("Title", "input", "title", { required: true, maxLength: 300 }),
    h(
      "div.field-row",
      renderField("Severity", "select", "severity", {}, SEVERITIES.map((severity) => h("option", severity))),
      renderField("Target", "input", "target", { required: true, maxLength: 300 }),
    ),
    renderField("Description", "textarea", "description", { rows: 3, maxLength: 10_000 }),
    renderField("Remediation", "textarea", "remediation", { rows: 2, maxLength: 10_000 }),
    h("fieldset", h("legend", "Evidence"), evidenceList, picker.input, picker.results),
    errorText,
    h("div.actions", renderButton("Cancel", () => dialog.close()), saveButton),
  );
  const dialog = h("dialog.finding-editor", { ariaLabel: title, onclose: () => dialog.remove() }, form);
  document.body.appendChild(dialog).showModal();
  showEvidence();
  picker.search();
}
