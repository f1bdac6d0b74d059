// Renders a task's verdict, with the evidence for each claim.

import { formatCount, h } from "./dom.js";
import { renderCall } from "./event-view.js";
import { renderMarkdown } from "./markdown.js";
import { renderButton } from "./operations.js";

const OUTCOMES = {
  verified: ["✓✓", "Verified", "The requester's checks passed in a fresh process."],
  done: ["✓", "Done", "Tools ran, no failure is open, and nothing seen contradicts the claim."],
  unconfirmed: ["?", "Unconfirmed", "Nothing failed, but nothing seen supports the claim."],
  stopped: ["■", "Stopped", "The task did not finish."],
};
const CLAIM_SYMBOLS = { supported: "✓", contradicted: "✕", unconfirmed: "?" };

/** `revealStep(stepNumber, quote)` shows a step of the task. */
export function renderVerdict(result, view, revealStep) {
  const { outcome, summary, detail, answer, review, evidence: claims } = result;
  const [symbol, label] = OUTCOMES[outcome];
  const hasSucceeded = outcome === "verified" || outcome === "done";
  const verdict = h(
    "div.verdict",
    h(
      "div.header",
      h("span.badge", h("i", { ariaHidden: true }, symbol), label),
      h("span.review", formatReviewStatus(review)),
    ),
    hasSucceeded ? renderMarkdown(answer || summary) : h("p.cause", detail || summary),
    !hasSucceeded && !detail.includes(answer) &&
      h("div.report", h("h2", "The AI's report, not confirmed"), renderMarkdown(answer)),
    claims.length && h("ul.claims", claims.map((claim) => renderClaim(claim, revealStep))),
    renderEvidence(result, view, revealStep),
  );
  verdict.dataset.outcome = outcome;
  return verdict;
}

function formatReviewStatus(review) {
  if (!review) return "Not reviewed";
  return review.error ? `The review by ${review.model} failed` : `Reviewed by ${review.model}`;
}

function renderClaim({ claim, status, step, quote, note }, revealStep) {
  const content = [h("span", step ? `step ${step}` : "final state"), quote && h("code", quote)];
  const source = step
    ? renderButton(content, () => revealStep(step, quote), ".citation")
    : quote && h("div.citation", content);
  const symbol = h("i", { role: "img", ariaLabel: status, title: status }, CLAIM_SYMBOLS[status]);
  return h(`li.${status}`, symbol, h("div", h("p", claim, note && h("span.muted", ` · ${note}`)), source));
}

function renderEvidence(
  { outcome, reason, steps, review },
  { checks, failed_calls, usage },
  revealStep,
) {
  const counts = [formatCount(steps.filter((step) => !step.not_run).length, "call"), usage];
  const renderClosedFailure = ({ step, why }) =>
    h("p", renderButton(`step ${step}`, () => revealStep(step), ".citation"), " ", why);
  return h(
    "details.evidence",
    h("summary", "Evidence"),
    h("p", OUTCOMES[outcome][2]),
    review?.error && h("p", review.error),
    checks && [h("h2", "Checks"), checks.map(renderCall)],
    failed_calls && [h("h2", "Calls that did not exit 0"), failed_calls.map(renderCall)],
    review?.closed_failures.length &&
      [h("h2", "Failures that the review closed"), review.closed_failures.map(renderClosedFailure)],
    h("p", h("code", reason), ` · ${counts.filter(Boolean).join(" · ")}`),
  );
}
