// The Findings panel: the findings, the hosts and the client's report.

import { getJson, postJson } from "../connection.js";
import { confirmAction } from "../dialogs.js";
import { formatCount, h, renderIfChanged, renderTime, setChildren } from "../dom.js";
import { jumpToEntry } from "../navigation.js";
import { renderButton } from "../operations.js";
import { registerPanel } from "../panels.js";
import { onEntry, onReset, onStatus, store } from "../store.js";
import { addStepAction } from "../task-card.js";
import { reportErrors } from "../toast.js";
import { describeStep, openFindingEditor } from "./finding-editor.js";
import { renderHostTable } from "./hosts.js";
import { downloadResponse, loadInto } from "./shared.js";

const REPORT_FORMATS = { html: "HTML", md: "Markdown", json: "JSON" };

const [toolbar, list, hosts] = [h("div.toolbar"), h("div.findings"), h("div.hosts")];
const panel = registerPanel({ id: "findings", label: "Findings", order: 30, onShow: refreshHosts });
const openNumbers = new Set();
let undecidedCount = 0;

function refreshHosts() {
  if (panel.isVisible) loadInto(hosts, getJson("hosts"), renderHostTable);
}

function refreshFindings() {
  loadInto(list, getJson("findings"), (records) => {
    undecidedCount = records.filter(({ status }) => status === "proposed").length;
    panel.setBadge(undecidedCount);
    return records.length ? records.map(renderFinding) : h("p.muted", "No findings yet. The AI and members add them.");
  });
}

function renderStep(step) {
  const { status, output } = step.view;
  const link = renderButton(describeStep(step), () => jumpToEntry(step), ".link", { title: "Show it in the history" });
  return h("div.cited-step", link, " ", h("span.muted", status), output && h("pre", { tabIndex: 0 }, output.trimEnd()));
}

function renderActions({ number, revision, status, finding }) {
  const decide = (status) => () => reportErrors(postJson(`findings/${number}/decision`, { status, revision }));
  // After a decision the pressed button is gone, and the focus moves to the first one with its key.
  const properties = { focusKey: `actions-${number}` };
  return h(
    "div.row-actions",
    status !== "accepted" && renderButton("Accept", decide("accepted"), ".primary", properties),
    renderButton("Edit", () => openFindingEditor(finding, { number, revision }), "", properties),
    status !== "dismissed" && renderButton("Dismiss", decide("dismissed"), ".subtle", properties),
  );
}

function renderFinding(record) {
  const { number, status, finding: { title, severity, target, description, remediation, evidence } } = record;
  const steps = h("div");
  const ontoggle = ({ target: { open } }) => {
    if (!open) return openNumbers.delete(number);
    openNumbers.add(number);
    loadInto(steps, Promise.all(evidence.map((seq) => getJson("evidence", { seq }))), (all) => all.map(renderStep));
  };
  return h(
    `article.finding.is-${status}`,
    h("div.finding-title", h(`span.severity.is-${severity}`, severity), h("h3", `${number}. ${title}`)),
    h(
      "p.muted",
      h("code", target),
      ` · from ${record.reported_by}, `,
      renderTime(record.reported_at),
      " · ",
      h("span.decision", record.decided_by ? `${status} by ${record.decided_by}` : "awaits review"),
    ),
    description && h("p.text", description),
    h(
      "details",
      { open: openNumbers.has(number), ontoggle },
      h("summary", { focusKey: `summary-${number}` }, "Remediation and evidence"),
      remediation && h("p.text", remediation),
      steps,
    ),
    store.isGranted && renderActions(record),
  );
}

async function downloadReport(format) {
  const question = `The report has only accepted findings. It omits ${formatCount(undecidedCount, "finding")}` +
    " awaiting review.";
  if (undecidedCount && !await confirmAction(question, "Download anyway")) return;
  await downloadResponse("client-report", { format });
}

function renderToolbar() {
  const options = Object.entries(REPORT_FORMATS).map(([value, label]) => h("option", { value }, label));
  const format = h("select", { ariaLabel: "Report format" }, options);
  return [
    renderButton("Add finding", () => openFindingEditor()),
    renderButton("Client report", () => downloadReport(format.value), ".primary"),
    format,
  ];
}

setChildren(panel.element, toolbar, h("h2", "Findings"), list, h("h2", "Hosts and services"), hosts);
addStepAction(({ seq }) => renderButton("Cite in a finding", () => openFindingEditor({ evidence: [seq] }), ".subtle"));

onStatus(() =>
  renderIfChanged(toolbar, store.isGranted, () => {
    refreshFindings();
    return store.isGranted && renderToolbar();
  })
);
onReset(() => {
  refreshFindings();
  refreshHosts();
});
onEntry(({ event }) => {
  if (event.type.startsWith("finding_")) refreshFindings();
  if (event.type === "hosts_recorded") loadInto(hosts, Promise.resolve(event.table), renderHostTable);
});
