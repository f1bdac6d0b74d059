"""The verifiers for facts about the model's last response, which no reviewer can overrule."""

from msgspec.structs import replace

from codriver.bridge.harness.context.messages import has_unexecuted_call
from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.verification import exit_status
from codriver.bridge.harness.verification.values import (
    ECHOING_TOOLS,
    find_supported_claims,
    trace_values,
)
from codriver.bridge.harness.verification.verifier import (
    MARKER,
    VerificationContext,
    get_last_output,
)
from codriver.prompts import render_prompt


async def verify_not_truncated(context: VerificationContext) -> Verdict | None:
    if not context.response.is_truncated:
        return None
    nudge = render_prompt("loop.nudge_cut")
    return Verdict(Reason.STALLED, "the model's reply was cut off", nudge=nudge)


async def verify_not_blocked(context: VerificationContext) -> Verdict | None:
    if context.marker != "BLOCKED":
        return None
    verdict = build_blocked_verdict(context.state, MARKER.split(context.response.text)[-1].strip())
    return replace(verdict, nudge=build_blocked_nudge(context))


async def verify_tool_ran(context: VerificationContext) -> Verdict | None:
    if any(record.step.tool not in ECHOING_TOOLS for record in context.state.executed_records):
        return None
    if verdict := exit_status.find_failure_verdict(context):
        return verdict
    nudge = render_prompt("loop.nudge_no_tool", native=context.uses_native_calls)
    return Verdict(Reason.NO_TOOL, "model described the task but never ran a tool", nudge=nudge)


async def verify_finished(context: VerificationContext) -> Verdict | None:
    return build_stalled_verdict() if not context.marker and is_filler(context.claim) else None


async def verify_no_unexecuted_call(context: VerificationContext) -> Verdict | None:
    if context.marker or not has_unexecuted_call(context.response, context.uses_native_calls):
        return None
    detail = "the last reply contains a command that did not run"
    return Verdict(Reason.UNSUPPORTED, detail, context.response.text)


async def accept_claim(context: VerificationContext) -> Verdict:
    state, claim = context.state, context.claim
    claims = find_supported_claims(state, claim, trace_values(state, claim))
    return Verdict(Reason.COMPLETED, claim or get_last_output(state) or "Done.", claims=claims)


def is_filler(claim: str) -> bool:
    """Whether `claim` is empty, or its punctuation announces something that does not follow."""
    return not claim or claim.endswith((":", "：", "...", "…"))


def build_blocked_nudge(context: VerificationContext) -> str | None:
    """A model that gives up before any call, or after a failed one, is asked once to try."""
    state = context.state
    last_record = state.records[-1] if state.records else None
    # A refusal or a rejection is not an obstacle to work around.
    is_denied = any(record.step.not_run == "rejected" for record in state.records)
    if state.nudge_count or is_denied or (last_record and not last_record.ran):
        return None
    failures = exit_status.find_open_failures(state.executed_records)
    if last_record and not failures:
        return None
    failure = failures[-1] if failures else None
    cure = failure and exit_status.suggest_remediation(failure.exit_code, context.sandbox.scope)
    return render_prompt("review.nudge_blocked", failure=failure, cure=cure)


def build_blocked_verdict(state: TaskState, cause: str) -> Verdict:
    evidence = exit_status.format_failure(state, exit_status.find_open_failures(state.records))
    return Verdict(Reason.BLOCKED, f"blocked: {cause[:200]}", evidence)


def build_stalled_verdict() -> Verdict:
    detail = "model stalled before finishing; task likely incomplete"
    return Verdict(Reason.STALLED, detail, nudge=render_prompt("loop.nudge_filler"))


def build_budget_verdict(state: TaskState) -> Verdict:
    detail = f"the budget of {state.describe_budget()} is spent; task likely incomplete"
    return Verdict(Reason.BUDGET, detail, get_last_output(state))
