"""Finds the values in a report, and where each first appeared. Only their form is examined."""

import posixpath
import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from codriver.bridge.harness.result import Claim
from codriver.bridge.harness.shell_syntax import LITERAL_OUTPUT_COMMANDS, starts_background_job
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.tools.registry import get_commands

MAX_VALUE_COUNT = 40
MAX_SCANNED_LENGTH = 20_000
MAX_MATCHED_LINES = 200
MAX_EXCERPT_LENGTH = 200
# These repeat the model's text or earlier steps, and observe nothing.
ECHOING_TOOLS = ("report_finding", "search_steps")
WRAPPED_VALUE = re.compile(r"\w{1,40}\{([^{}\s]{1,200})\}", re.ASCII)
MARKED_TEXT = re.compile(r'`([^`\n]{1,200})`|\*\*([^*\n]{1,200})\*\*|"([^"\n]{1,200})"')
TOKEN = re.compile(rf"{WRAPPED_VALUE.pattern}|[~/]?\w+(?:[.,:/@+=-]\w+)*", re.ASCII)
GROUPED_NUMBER = re.compile(r"\d{1,3}(,\d{3})+")
DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?!\.?\d)")
LIST_NUMBER = re.compile(r"(?m)^ *\d+[.)] ")


class ValueOrigin(Struct, frozen=True):
    value: str
    # "worker" is an argument of a call. "report" means that it appeared nowhere earlier.
    source: Literal["task", "worker", "output", "report"]
    step: int | None = None
    excerpt: str = ""


def iterate_numbered_records(state: TaskState) -> Iterator[tuple[int, ToolCallRecord]]:
    """Yields each record with its 1-based index in `state.steps`."""
    step_number = 1
    for record in state.records:
        yield step_number, record
        step_number += 1 + len(record.skipped)


def join_arguments(record: ToolCallRecord) -> str:
    return "\n".join(map(str, record.step.arguments.values()))


def has_computed_output(record: ToolCallRecord) -> bool:
    """False for a call that only echoes what the model wrote, which proves nothing."""
    if not record.ran or record.step.tool in ECHOING_TOOLS:
        return False
    commands = get_commands(record)
    return not commands or any(
        command.program not in LITERAL_OUTPUT_COMMANDS or command.writes or "$" in command.text
        for command in commands
    )


def leaves_process_running(record: ToolCallRecord) -> bool:
    command = str(record.step.arguments.get("command", ""))
    return record.ran and (record.step.running or starts_background_job(command))


def find_values(report: str) -> list[str]:
    """Returns quoted or emphasised text, and each token that is more than a plain word."""
    text = LIST_NUMBER.sub("", report[:MAX_SCANNED_LENGTH])
    tokens = [match[0] for match in TOKEN.finditer(text) if re.search(r"[\d_./@:{]", match[0])]
    marked = [match[match.lastindex or 0].strip("`* ") for match in MARKED_TEXT.finditer(text)]
    return list(dict.fromkeys(filter(None, [*tokens, *marked])))[:MAX_VALUE_COUNT]


def trace_values(state: TaskState, report: str) -> list[ValueOrigin]:
    task = state.task
    given = [task.text, *task.notes, *(order.text for order in state.orders)]
    given += [summary for _, summary in task.previous_results]
    sources: list[tuple[ValueOrigin, str]] = [(ValueOrigin("", "task"), "\n".join(given))]
    for step_number, record in iterate_numbered_records(state):
        sources.append((ValueOrigin("", "worker", step_number), join_arguments(record)))
        if has_computed_output(record):
            sources.append((ValueOrigin("", "output", step_number), record.step.output))
    sources.append((ValueOrigin("", "output"), "\n".join(state.typed_commands)))
    return [_trace_value(value, sources) for value in find_values(report)]


def find_supported_claims(state: TaskState, report: str, origins: list[ValueOrigin]) -> list[Claim]:
    """Returns the report's computed values, or else its changed files or a line of output."""
    computed = [origin for origin in origins if origin.source == "output"]
    if claims := [Claim(it.value, "supported", it.step, it.excerpt) for it in computed]:
        return claims
    report = report[:MAX_SCANNED_LENGTH]
    values = {posixpath.basename(origin.value) for origin in origins}
    if paths := [path for path in state.changed_paths if posixpath.basename(path) in values]:
        return [Claim(f"{path} changed", "supported") for path in paths[:MAX_VALUE_COUNT]]
    for step_number, record in reversed(list(iterate_numbered_records(state))):
        lines = record.step.output.splitlines() if has_computed_output(record) else []
        for line in filter(None, map(str.strip, lines[-MAX_MATCHED_LINES:])):
            if find_excerpt(line, report) and not find_excerpt(line, state.task.text):
                return [Claim(line[:200], "supported", step_number, line[:200])]
    return []


def find_excerpt(value: str, text: str) -> str | None:
    """Returns the part of a line of `text` that has `value` as a whole token, or None."""
    if value not in text:
        return None
    pattern = rf"(?<![A-Za-z\d]){re.escape(value)}(?![A-Za-z\d])"
    if not (match := re.search(pattern, text)):
        return None
    margin = MAX_EXCERPT_LENGTH // 2
    before = text[max(0, match.start() - margin) : match.start()].rpartition("\n")[2]
    after = text[match.end() : match.end() + margin].partition("\n")[0]
    return f"{before}{value}{after}".strip()


def _find_unrounded_numbers(value: str, text: str) -> list[str]:
    if not DECIMAL.fullmatch(value):
        return []
    decimal_count = len(value.partition(".")[2])
    return [it for it in DECIMAL.findall(text) if f"{float(it):.{decimal_count}f}" == value]


def _trace_value(value: str, sources: list[tuple[ValueOrigin, str]]) -> ValueOrigin:
    spellings = [value]
    if wrapped := WRAPPED_VALUE.fullmatch(value):
        spellings.append(wrapped[1])
    elif GROUPED_NUMBER.fullmatch(value):
        spellings.append(value.replace(",", ""))
    for origin, text in sources:
        for spelling in (*spellings, *_find_unrounded_numbers(value, text)):
            if excerpt := find_excerpt(spelling, text):
                return ValueOrigin(value, origin.source, origin.step, excerpt)
    return ValueOrigin(value, "report")
