"""Compares the files that a task's text names with what the commands did to them."""

import posixpath
from collections.abc import Iterator

from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.shell_syntax import LITERAL_OUTPUT_COMMANDS
from codriver.bridge.harness.small_model.task_analysis import TaskAnalysis, analyze_task
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.tools.registry import get_commands, is_shell_tool
from codriver.bridge.harness.verification.verifier import VerificationContext
from codriver.prompts import render_prompt
from codriver.sandbox.protocol import FileStatus, TaskSandbox

Files = dict[str, FileStatus]


async def stat_task_files(state: TaskState, sandbox: TaskSandbox) -> Files:
    """Returns the status of each existing file that the task names."""
    analysis = analyze_task(state.task.text)
    names = [*analysis.names, *state.initial_files]
    return await sandbox.stat_files(names, state.start_directory, analysis.search_directory)


async def verify_file_constraints(context: VerificationContext) -> Verdict | None:
    """Further work cannot undo these violations, so there is no nudge."""
    state, analysis = context.state, analyze_task(context.state.task.text)
    files = await stat_task_files(state, context.sandbox)
    for name in analysis.protected:
        if (old := state.initial_files.get(name)) and not old.is_directory:
            new = files.get(name)
            if not new or new.modified != old.modified:
                return Verdict(Reason.UNSUPPORTED, format_issue("protected", name=name))
    for name, role in analysis.names.items():
        if role == "input" and name not in state.initial_files and _was_fabricated(name, state):
            return Verdict(Reason.UNSUPPORTED, format_issue("invented", name=name))
    return None


def format_issue(key: str, **values: object) -> str:
    """`key` names a template in prompts/doubts.toml."""
    return render_prompt(f"doubts.{key}", **values)


def find_output_issues(state: TaskState, files: Files) -> Iterator[str]:
    analysis = analyze_task(state.task.text)
    for name, role in analysis.names.items():
        if role == "output" and not analysis.has_words("if|unless"):
            file = files.get(name)
            if not file and not was_changed(name, state):
                yield format_issue("missing", name=name)
            elif file and not (file.size or file.is_directory or _may_be_empty(analysis, state)):
                yield format_issue("empty", name=name)


def has_computed_output(record: ToolCallRecord) -> bool:
    """False for a command that only echoes what the model wrote, which proves nothing."""
    return bool(record.page) or any(
        command.program not in LITERAL_OUTPUT_COMMANDS or command.writes or "$" in command.text
        for command in get_commands(record)
    )


def join_arguments(record: ToolCallRecord) -> str:
    return "\n".join(map(str, record.step.arguments.values()))


def was_changed(name: str, state: TaskState) -> bool:
    suffix = "/" + posixpath.normpath(name).removeprefix("~").lstrip("/")
    # A file can be created and compressed by one command.
    compressed_suffix = suffix + ".gz" * analyze_task(state.task.text).has_words("gzip|compress")
    return any(path.endswith((suffix, compressed_suffix)) for path in state.changed_paths)


def _may_be_empty(analysis: TaskAnalysis, state: TaskState) -> bool:
    has_content = analysis.has_words("save|write|contain\\w*|with|to|into|that|prints?")
    moves_empty = any(not file.size for file in state.initial_files.values())
    return analysis.has_words("empty|blank|touch|truncate") or not has_content or moves_empty


def _was_fabricated(name: str, state: TaskState) -> bool:
    """Whether the first call that changed the missing input `name` created it from literal text."""
    base = posixpath.basename(name)
    for record in state.records:
        for command in get_commands(record):
            is_creator = command.program in ("touch", "mkdir")
            targets = command.operands if is_creator else command.writes
            is_literal = is_creator or command.prints_literal or not is_shell_tool(record.step.tool)
            if is_literal and base in (posixpath.basename(t.rstrip("/")) for t in targets):
                return True
        if any(posixpath.basename(path) == base for path in record.changed):
            return False
    return False
