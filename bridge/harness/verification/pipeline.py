"""The ordered verifiers. `DONE:` is a claim, and the first verifier with a verdict decides."""

from collections.abc import Iterable

from msgspec.structs import replace

from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.verification import checks, completion, evidence, exit_status, review
from codriver.bridge.harness.verification.verifier import VerificationContext, Verifier

VERIFIERS: list[Verifier] = [
    completion.verify_not_truncated,
    checks.run_checks,
    completion.verify_not_blocked,
    completion.verify_tool_ran,
    checks.verify_checks,
    completion.verify_finished,
    completion.verify_no_unexecuted_call,
    review.verify_by_review,
    # The rest is reached only without a reviewer.
    exit_status.verify_no_open_failures,
    evidence.verify_claim,
    completion.accept_claim,
]


async def verify_task(verifiers: Iterable[Verifier], context: VerificationContext) -> Verdict:
    state = context.state
    state.verification.report = context.claim or state.verification.report
    for verifier in verifiers:
        if verdict := await verifier(context):
            if verdict.reason is Reason.NO_RESULT and not state.has_turns_left:
                budget_verdict = completion.build_budget_verdict(state)
                return replace(verdict, reason=budget_verdict.reason, detail=budget_verdict.detail)
            return verdict
    return Verdict(Reason.UNSUPPORTED, "no verifier accepted the result")
