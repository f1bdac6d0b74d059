"""Collects the evidence of a task, and formats it as a review request of bounded length.

Each line of untrusted text gets DATA_PREFIX, so that it cannot pass for a line of the harness.
"""

import asyncio
import posixpath
import shlex
from collections.abc import Sequence

from msgspec import Struct

from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.verification.exit_status import find_open_failure_steps
from codriver.bridge.harness.verification.file_evidence import describe_file
from codriver.bridge.harness.verification.values import (
    ValueOrigin,
    has_computed_output,
    iterate_numbered_records,
    join_arguments,
    leaves_process_running,
    trace_values,
)
from codriver.sandbox.output import truncate_middle
from codriver.sandbox.protocol import TaskSandbox
from codriver.sandbox.redaction import Redactor

DATA_PREFIX = "| "
TRUNCATION_LINE = "\n[truncated]"
MAX_LISTED_PATHS = 40
MAX_DESCRIBED_PATHS = 12
MAX_BLOCK_LENGTH = 6000
MIN_STEP_LENGTH = 600
# A server that fails at startup needs this long to exit.
STARTUP_GRACE_SECONDS = 1
INSPECTION_TIMEOUT_SECONDS = 5
# PID 1 is the agent.
INSPECTION_COMMANDS = {
    "running processes": "ps -N -p 1 -C ps -o args=",
    "listening sockets": "ss -Hltunp",
}
ORIGIN_DESCRIPTIONS = {
    "task": "in the task",
    "worker": "in text that the worker typed",
    "output": "in output",
    "report": "in the report, and nowhere before it",
}


class Block(Struct, frozen=True):
    """A heading by the harness, and untrusted text."""

    heading: str
    data: str = ""


class Evidence(Struct, frozen=True):
    task: list[Block]
    report: str
    origins: list[ValueOrigin]
    steps: dict[int, list[Block]]
    open_steps: set[int]
    final_state: list[Block]


async def collect_evidence(state: TaskState, sandbox: TaskSandbox, report: str) -> Evidence:
    open_steps, origins = set(find_open_failure_steps(state)), trace_values(state, report)
    task = [Block("TASK", state.task.text)]
    if state.orders:
        task.append(Block("later amendments", "\n".join(order.text for order in state.orders)))
    if earlier := state.task.previous_results[-3:]:
        task.append(Block("earlier tasks, for context", "\n".join(map("\nResult: ".join, earlier))))
    if state.task.notes:
        task.append(Block("standing notes", "\n".join(state.task.notes)))
    steps = {
        step_number: _describe_step(step_number, record, step_number in open_steps)
        for step_number, record in iterate_numbered_records(state)
    }
    if any(map(leaves_process_running, state.records[-1:])):
        await asyncio.sleep(STARTUP_GRACE_SECONDS)
    final_state = await _describe_final_state(state, sandbox, origins)
    return Evidence(task, report, origins, steps, open_steps, final_state)


async def describe_paths(
    sandbox: TaskSandbox, paths: Sequence[str], originals: dict[str, str | None]
) -> list[Block]:
    blocks = []
    for path in paths:
        description, content = await describe_file(sandbox, path, originals)
        name = sandbox.redactor.redact_text(path)
        blocks.append(Block(f"file {name!r:.200}: {description}", content))
    return blocks


def format_request(evidence: Evidence, redactor: Redactor, max_length: int) -> str:
    """Returns at most `max_length` characters. The steps get what the other sections leave."""
    values = [_describe_origin(origin) for origin in evidence.origins]
    task = format_blocks(evidence.task, redactor, max_length // 6, max_length)
    sections = [
        format_blocks([Block("FINAL STATE"), *evidence.final_state], redactor, max_length // 4),
        format_blocks([Block("REPORT", evidence.report)], redactor, max_length // 6, max_length),
        format_blocks([Block("VALUES in the report"), *values], redactor, max_length // 12),
    ]
    step_length = max_length - sum(len(section) + 2 for section in (task, *sections))
    return "\n\n".join([task, _format_steps(evidence, redactor, step_length), *sections])


def format_blocks(
    blocks: Sequence[Block],
    redactor: Redactor,
    max_length: int,
    max_block_length: int = MAX_BLOCK_LENGTH,
) -> str:
    """Truncates the longest data until the text fits, and then drops the last lines."""
    redacted = [(redactor.redact_text(it.heading), redactor.redact_text(it.data)) for it in blocks]
    limit = min(max_block_length, max_length)
    while True:
        lines = []
        for heading, data in redacted:
            data_lines = truncate_middle(data, limit).splitlines()
            lines += [heading, *(DATA_PREFIX + line for line in data_lines)]
        text = "\n".join(lines)
        if len(text) <= max_length:
            return text
        if limit < 80:
            return text[: max_length - len(TRUNCATION_LINE)].rpartition("\n")[0] + TRUNCATION_LINE
        limit = limit * 3 // 4


def _format_steps(evidence: Evidence, redactor: Redactor, max_length: int) -> str:
    """If not all steps fit, keeps open failures, the origins of values, and the latest steps."""
    cited_steps = {origin.step for origin in evidence.origins}
    by_priority = sorted(
        evidence.steps, key=lambda it: (it in evidence.open_steps or it in cited_steps, it)
    )
    numbers, count = list(evidence.steps), max(3, max_length // MIN_STEP_LENGTH)
    while True:
        kept_steps = {*by_priority[-count:], *numbers[-(count // 3) :]}
        blocks = [block for number in sorted(kept_steps) for block in evidence.steps[number]]
        if omitted_count := len(numbers) - len(kept_steps):
            blocks.insert(0, Block(f"{omitted_count} steps are omitted"))
        text = format_blocks(blocks, redactor, max_length)
        count = min(count, len(numbers)) * 2 // 3
        if count < 3 or not text.endswith(TRUNCATION_LINE):
            return text


def _describe_step(step_number: int, record: ToolCallRecord, is_open: bool) -> list[Block]:
    step = record.step
    if not record.ran:
        status = f"did not run ({step.not_run})"
    elif step.running:
        status = "still running"
    else:
        status = "interrupted" if step.exit_code is None else f"exit {step.exit_code}"
    tool_name = step.tool if record.ran else "a call"
    heading = f"STEP {step_number}: {tool_name}, {status}{', OPEN FAILURE' * is_open}"
    arguments = "\n".join(f"{name}: {value}" for name, value in step.arguments.items())
    blocks = [Block(heading, join_arguments(record) if len(step.arguments) == 1 else arguments)]
    if not step.output.strip():
        blocks.append(Block("no output"))
    elif has_computed_output(record) or not record.ran:
        blocks.append(Block("output", step.output))
    else:
        blocks.append(Block("output, which only repeats earlier text", step.output))
    hidden = [it for it in record.failures if record.ran and it.exit_code != step.exit_code]
    details = {
        "inner failures": [f"{it.command} {it.failure_kind}" for it in hidden],
        "changed": record.changed[:MAX_LISTED_PATHS],
        "notes to the worker": list(filter(None, record.notes)),
    }
    return blocks + [Block(name, "\n".join(lines)) for name, lines in details.items() if lines]


def _describe_origin(origin: ValueOrigin) -> Block:
    step = f", step {origin.step}" if origin.step else ""
    excerpt = origin.excerpt if origin.source == "output" else ""
    heading = f"first seen {ORIGIN_DESCRIPTIONS[origin.source]}{step}"
    return Block(heading, origin.value + (f"  in: {excerpt}" if excerpt else ""))


async def _describe_final_state(
    state: TaskState, sandbox: TaskSandbox, origins: Sequence[ValueOrigin]
) -> list[Block]:
    originals, changed_paths = state.verification.original_texts, state.changed_paths
    named_paths = [origin.value for origin in origins if origin.value.startswith("/")]
    names = {posixpath.basename(origin.value) for origin in origins}
    # Files that the report or a call names precede by-products, such as caches.
    changed_paths.sort(
        key=lambda path: (posixpath.basename(path) not in names, path not in originals, len(path))
    )
    blocks = [Block(f"{len(changed_paths)} paths were created, changed or deleted")]
    commands = dict(INSPECTION_COMMANDS)
    if paths := [*changed_paths[:MAX_LISTED_PATHS], *named_paths[:MAX_DESCRIBED_PATHS]]:
        operands = shlex.join(path for path in dict.fromkeys(paths) if path.isprintable())
        stat_command = f"stat -c '%A %U:%G %s bytes %N' -- {operands}"
        commands = {"changed paths, and paths in the report": stat_command} | commands
    for heading, command in commands.items():
        result = await sandbox.exec(command, INSPECTION_TIMEOUT_SECONDS)
        if result.exit_code in (0, 1):
            output = "\n".join(line[:300] for line in result.output.splitlines())
            blocks.append(Block(heading if output else f"{heading}: none", output))
        else:
            blocks.append(Block(f"{heading}: unknown"))
    if state.typed_commands:
        blocks.append(Block("commands that a person ran", "\n".join(state.typed_commands)))
    return blocks + await describe_paths(sandbox, changed_paths[:MAX_DESCRIBED_PATHS], originals)
