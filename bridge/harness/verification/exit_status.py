"""Tracks which failures are still open, which means that no later call has resolved them."""

import re
from collections.abc import Sequence

from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.shell_syntax import READ_ONLY_COMMANDS, SHELLS, parse_commands
from codriver.bridge.harness.state import Failure, TaskState, ToolCallRecord
from codriver.bridge.harness.tools.failures import has_error_message, resolves_failure
from codriver.bridge.harness.tools.registry import get_commands
from codriver.bridge.harness.verification.values import iterate_numbered_records
from codriver.bridge.harness.verification.verifier import VerificationContext, get_output_tail
from codriver.prompts import render_prompt
from codriver.sandbox.scope import PACKAGES

MASKING_SUFFIX = re.compile(r"\|\|\s*(true|:|echo|exit 0)|;\s*(true|:|echo|exit 0)")


async def verify_no_open_failures(context: VerificationContext) -> Verdict | None:
    return find_failure_verdict(context)


def find_failure_verdict(context: VerificationContext) -> Verdict | None:
    failures = find_open_failures(context.state.records)
    if not failures:
        return None
    return build_failure_verdict(context.state, failures[-1], context.sandbox.scope)


def find_open_failures(records: Sequence[ToolCallRecord]) -> list[Failure]:
    failures: list[Failure] = []
    for record in records:
        if record.ran and not (record.failures or record.step.running):
            commands = get_commands(record)
            failures = [
                failure
                for failure in failures
                if not (failure.is_recoverable and record.changed)
                and not any(resolves_failure(command, failure) for command in commands)
            ]
        failures += record.failures
    return failures


def find_open_failure_steps(state: TaskState) -> dict[int, Failure]:
    """Maps the number of each step that has an open failure to its last one."""
    # By identity, because a closed failure can equal a later, open one.
    open_ids = set(map(id, find_open_failures(state.records)))
    return {
        step_number: failure
        for step_number, record in iterate_numbered_records(state)
        for failure in record.failures
        if id(failure) in open_ids
    }


def has_masked_failure(record: ToolCallRecord) -> bool:
    """Whether a status was discarded in a subshell, and no output shows a success."""
    output = record.step.output
    for command in get_commands(record):
        if re.search(r"\$\(|`", command.text) and has_error_message(output):
            return True
        is_inline_script = command.program in SHELLS and "-c" in command.arguments
        script = command.arguments[-1] if is_inline_script else ""
        if MASKING_SUFFIX.search(script) and any(
            inner.program not in READ_ONLY_COMMANDS for inner in parse_commands(script)
        ):
            has_output = any(line not in script for line in output.splitlines())
            return not record.changed and (not has_output or has_error_message(output))
    return False


def build_failure_verdict(state: TaskState, failure: Failure, scope: list[str]) -> Verdict:
    subject = "last command" if failure in state.records[-1].failures else "an earlier command"
    nudge = render_prompt(
        "loop.nudge_failure",
        command=failure.command[:200],
        how=failure.failure_kind,
        cure=suggest_remediation(failure.exit_code, scope),
    )
    detail = f"{subject} {failure.failure_kind}; task likely incomplete"
    return Verdict(Reason.COMMAND_FAILED, detail, format_failure(state, [failure]), nudge)


def format_failure(state: TaskState, failures: Sequence[Failure]) -> str:
    """Returns the command and the output tail of the last of `failures`, or "" if there is none."""
    for record in reversed(state.records):
        if failures and failures[-1] in record.failures:
            return f"$ {failures[-1].command[:100]}\n{get_output_tail(record.step.output)}"
    return ""


def suggest_remediation(exit_code: int | None, scope: list[str]) -> str:
    return render_prompt(
        "tools.cure", exit_code=exit_code, packages=PACKAGES in scope, switch=PACKAGES
    )
