"""The breaker: detects a model that repeats calls without progress."""

from collections.abc import Sequence

from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools.registry import get_call_key, get_commands

MAX_POLL_COUNT = 10
# The exit codes with which a client reports that a server is not ready.
NOT_READY_EXIT_CODES = {"curl": (7, 28, 52, 56), "wget": (4,), "nc": (1,), "ncat": (1,)}


def detect_loop(records: Sequence[ToolCallRecord]) -> str | None:
    """Returns a description of the loop that the last records form, or None."""
    if len(records) < 2:
        return None
    steps = [record.step for record in records[-MAX_POLL_COUNT:]]
    keys = [get_call_key(step.tool, step.arguments) for step in steps]
    results = [(key, step.exit_code, step.output) for key, step in zip(keys, steps, strict=True)]
    tool = steps[-1].tool
    if any(map(_is_waiting_for_command, records[-2:])):
        return None
    if any(map(_is_poll, records[-2:])):
        if len(results) < MAX_POLL_COUNT or results[2:] != results[:-2]:
            return None
        description = f"{MAX_POLL_COUNT} consecutive calls waited, and nothing changed"
    elif keys[-1] == keys[-2] and records[-1].failures and records[-2].failures:
        description = f"tool {tool} failed 2 consecutive times with identical arguments"
    elif results[-3:] == [results[-1]] * 3:
        description = f"tool {tool} ran 3 consecutive times with identical arguments and results"
    elif results[-4:-2] == results[-2:]:
        description = "the same two calls alternated with identical results"
    else:
        return None
    return f"{description} — stopping before the iteration budget burns"


def is_repeated_call(records: Sequence[ToolCallRecord]) -> bool:
    """Whether the last two calls had the same arguments and result, and were not waiting."""
    if len(records) < 2 or records[-1].step != records[-2].step:
        return False
    return not (_is_waiting_for_command(records[-1]) or _is_poll(records[-1]))


def _is_waiting_for_command(record: ToolCallRecord) -> bool:
    step = record.step
    return step.running and step.tool == "send_input" and not step.arguments.get("text")


def _is_poll(record: ToolCallRecord) -> bool:
    exit_codes = {record.step.exit_code, *(failure.exit_code for failure in record.failures)}
    return any(
        command.program == "sleep"
        or not exit_codes.isdisjoint(NOT_READY_EXIT_CODES.get(command.program, ()))
        for command in get_commands(record)
    )
