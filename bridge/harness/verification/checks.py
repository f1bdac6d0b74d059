"""Runs the requester's checks. Only these can give the outcome `verified`."""

from codriver.bridge.harness.result import Check, Reason, Verdict
from codriver.bridge.harness.tools.base import MAX_STEP_OUTPUT
from codriver.bridge.harness.verification.completion import is_filler
from codriver.bridge.harness.verification.verifier import VerificationContext, get_output_tail
from codriver.prompts import render_prompt
from codriver.sandbox.output import truncate_middle


async def run_check(context: VerificationContext, command: str) -> Check:
    result = await context.sandbox.exec(command, context.check_timeout)
    output = truncate_middle(result.output.rstrip("\n"), MAX_STEP_OUTPUT)
    return Check(command, result.exit_code, output)


async def run_checks(context: VerificationContext) -> None:
    """Runs before `BLOCKED:` is accepted, so that the result shows the checks in any case."""
    state = context.state
    if state.executed_records:
        state.checks = [await run_check(context, command) for command in state.task.checks]


async def verify_checks(context: VerificationContext) -> Verdict | None:
    if not context.state.checks:
        return None
    for check in context.state.checks:
        if check.exit_code != 0:
            kind = "timed out" if check.exit_code is None else f"exited {check.exit_code}"
            output = truncate_middle(check.output, 1000)
            nudge = render_prompt(
                "loop.nudge_check", command=check.command, how=kind, output=output
            )
            evidence = f"$ {check.command}\n{get_output_tail(output)}"
            return Verdict(Reason.CHECK_FAILED, f"the check {kind}", evidence, nudge)
    summary = "The checks pass." if is_filler(context.claim) else context.claim
    return Verdict(Reason.CHECKS_PASSED, summary)
