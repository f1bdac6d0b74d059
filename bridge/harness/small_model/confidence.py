"""The last verifier for a small model: `done` needs a calibrated log-probability or a review."""

from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.small_model.strict_evidence import build_summary
from codriver.bridge.harness.verification import review
from codriver.bridge.harness.verification.verifier import VerificationContext
from codriver.prompts import render_prompt


async def verify_confidence(threshold: float | None, context: VerificationContext) -> Verdict:
    """`threshold` is None for a model that is not calibrated."""
    summary, log_probability = build_summary(context.state), context.state.log_probability
    if log_probability is None:
        cause = "no_log_probability"
    elif threshold is None:
        cause = "uncalibrated"
    elif log_probability >= threshold:
        return Verdict(Reason.COMPLETED, summary or "Done.")
    else:
        cause = "low_confidence"
    context.state.verification.report = summary
    return await review.review_report(context, summary or "Done.") or Verdict(
        Reason.LOW_CONFIDENCE, render_prompt(f"doubts.{cause}"), summary
    )
