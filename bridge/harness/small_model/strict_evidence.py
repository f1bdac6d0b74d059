"""The stricter verifiers for a small model.

Such a model says `DONE:` whatever happened, so its claim is ignored. The task's text is compared
with the commands and the files, and the answer to a question is a command's output.
"""

import posixpath
import re
from collections.abc import Iterator

from codriver import prompts
from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.shell_syntax import PREDICATE_COMMANDS
from codriver.bridge.harness.small_model import task_files
from codriver.bridge.harness.small_model.task_analysis import (
    URL,
    TaskAnalysis,
    analyze_task,
    mask_names,
)
from codriver.bridge.harness.small_model.task_files import Files, format_issue, join_arguments
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.tools.registry import get_commands
from codriver.bridge.harness.verification import completion
from codriver.bridge.harness.verification.exit_status import find_open_failures
from codriver.bridge.harness.verification.verifier import VerificationContext, get_last_output

EDIT_VERBS = (
    r"replace|change|set|fix|correct|repair|append|add|insert|update|(un)?comment|strip|switch"
    r"|convert|remove|delete|sort|in place|working|patch|apply|swap|restore|discard|revert|merge"
)
REMOVE_VERBS = (
    r"move|rename|delete|remove|rid|\w*zip|(de)?compress|rotate|empty|truncate|clear|wipe"
)
CHANGE_VERBS = (
    rf"{EDIT_VERBS}|{REMOVE_VERBS}|create|write|save|make|copy|(un)?pack|extract|follow|do what"
)
SHRINK_VERBS = rf"{REMOVE_VERBS}|strip|fix|correct|keep|dedup\w*|restore|discard|revert"
COPY_VERBS = "copy|back|backup|move|rename|link|symlink|duplicate"
RUN_VERBS = "run|execute|prints?|fix|correct"
PLAIN_WORDS = (
    r"(line|word|file|name|number|value|time|user|column|contain|appear|mention|message)s?|many"
    r"|that|this|what|which|with|without|from|into|have|does|there|them|then|most|each|every|only"
    r"|first|last|second|third|total|count|save|write|tell|show|text|same|list"
)
ERROR_MESSAGE = (
    r"(?im)^\S*: .*(error|cannot|no such|not found|denied|invalid)|^usage:|<title>.*(error|40\d)"
)


async def verify_not_blocked(context: VerificationContext) -> Verdict | None:
    """After a failure, a small model invents its reason, so the first issue replaces it."""
    if context.marker == "BLOCKED" and find_open_failures(context.state.records):
        files = await task_files.stat_task_files(context.state, context.sandbox)
        cause = next(find_issues(context.state, files), "the model gave up after a failure")
        # A nudge to repair the failure only gets a longer refusal.
        return completion.build_blocked_verdict(context.state, cause)
    return await completion.verify_not_blocked(context)


async def verify_work(context: VerificationContext) -> Verdict | None:
    """There is no nudge, because the feedback on the last call stated the issue."""
    files = await task_files.stat_task_files(context.state, context.sandbox)
    for issue in find_issues(context.state, files):
        return Verdict(
            Reason.UNSUPPORTED,
            issue,
            build_summary(context.state) or get_last_output(context.state),
        )
    return None


def find_issues(state: TaskState, files: Files) -> Iterator[str]:
    analysis = analyze_task(state.task.text)
    succeeded = [record for record in state.records if record.ran and not record.failures]
    if not succeeded:
        return
    yield from task_files.find_output_issues(state, files)
    yield from _find_skipped_steps(analysis, state, files)
    yield from _find_file_issues(analysis, state, files)
    yield from _find_script_issues(analysis, succeeded, files)
    has_error = re.search(ERROR_MESSAGE, succeeded[-1].step.output)
    if has_error and not analysis.has_words(r"errors?|messages?|lines?"):
        yield format_issue("complained")
    initial = state.initial_files
    has_changes = state.changed_paths or any(files.get(name) != initial[name] for name in initial)
    if analysis.is_question:
        yield from _find_answer_issues(analysis, succeeded, initial)
    elif analysis.has_words(CHANGE_VERBS) and not (has_changes or files.keys() - initial):
        yield format_issue("unchanged")
    elif not (has_changes or any(map(_has_effect, succeeded))):
        yield format_issue("no_output")


def build_summary(state: TaskState) -> str:
    """Returns the last computed output, after the changed paths unless the task is a question."""
    analysis = analyze_task(state.task.text)
    output = _extract_answer(analysis, [record for record in state.records if not record.failures])
    if analysis.is_question or (output and not state.changed_paths):
        return output
    paths = [posixpath.relpath(path, state.start_directory) for path in state.changed_paths]
    suffix = " and more" if paths[5:] else ""
    changed = f"Changed {', '.join(paths[:5])}{suffix}." if paths else ""
    return f"{changed}\n{output[-250:]}".strip()


def _has_effect(record: ToolCallRecord) -> bool:
    programs = {command.program for command in get_commands(record)}
    return bool(record.step.output.strip()) or not programs <= PREDICATE_COMMANDS | {"find"}


def _find_skipped_steps(analysis: TaskAnalysis, state: TaskState, files: Files) -> Iterator[str]:
    """Yields an issue for each part of the task that no command addresses."""
    ran = state.executed_records
    commands = "\n".join(join_arguments(record) for record in ran)
    # Sorting a result onto the screen does not sort the file that it was saved to.
    saves = "output" in analysis.names.values() and not analysis.is_question
    writes = "\n".join(join_arguments(r) for r in ran if r.changed) if saves else ""
    for words, pattern, hint in prompts.load_table("cues")["cues"]:
        if analysis.has_words(words) and not re.search(pattern, writes or commands, re.S):
            yield format_issue("skipped", hint=hint)
    seen = "\n".join([commands, *(r.step.output for r in ran), *state.changed_paths]).lower()
    for name in analysis.names:
        if posixpath.basename(name).lower() not in seen and name not in analysis.protected:
            yield format_issue("unused", name=name)
    new_contents = [file.head for name, file in files.items() if name not in state.initial_files]
    if analysis.is_question or new_contents:
        shown = "\n".join([seen, *new_contents]).lower()
        for word in _find_filter_words(analysis, state.initial_files):
            if word[:5] not in shown:
                yield format_issue("unselected", word=word)


def _find_filter_words(analysis: TaskAnalysis, inputs: Files) -> Iterator[str]:
    """Yields the task's words that occur in some lines of its input files but not in all."""
    words = set(re.findall(r"[a-z]{4,}", mask_names(analysis.text).lower()))
    for name, file in inputs.items():
        rows = [set(re.findall(r"[a-z]+", row)) for row in file.head.lower().splitlines()[1:]]
        if not file.is_directory and not name.endswith((".py", ".sh", ".md")):
            found = (w for w in sorted(words) if 0 < sum(w in row for row in rows) < len(rows))
            yield from (word for word in found if not re.fullmatch(PLAIN_WORDS, word))


def _find_file_issues(analysis: TaskAnalysis, state: TaskState, files: Files) -> Iterator[str]:
    remote = re.search(URL, analysis.text)
    for name in analysis.names:
        absent = name not in files and name not in state.initial_files
        if absent and not (remote or analysis.is_question or task_files.was_changed(name, state)):
            yield format_issue("missing", name=name)
    for name, old in state.initial_files.items():
        new = files.get(name)
        is_unchanged = new and (new.head, new.size) == (old.head, old.size)
        if is_unchanged and old.size == len(old.head) and _was_edited_by_sed(name, state):
            yield format_issue("unedited", name=name)
        if old.is_directory or not old.size or is_unchanged:
            continue
        shrank = new and new.head.count("\n") < old.head.count("\n") and new.size < old.size
        is_sed_edit = _was_edited_by_sed(name, state) and not analysis.is_question
        may_edit = analysis.has_words(EDIT_VERBS) or is_sed_edit
        is_requested = may_edit if new and new.size else analysis.has_words(REMOVE_VERBS)
        if not is_requested or (shrank and not analysis.has_words(SHRINK_VERBS)):
            yield format_issue("destroyed", name=name)
    created = {name: file for name, file in files.items() if name not in state.initial_files}
    directories = [file for file in created.values() if file.is_directory]
    for name, file in created.items():
        if file.is_directory:
            continue
        for directory in directories[:1]:
            is_unused = not (directory.head or "/" in name)
            belongs = is_unused or analysis.has_words("(in|inside) (it|there)")
            if belongs and not file.path.startswith(directory.path):
                yield format_issue("outside", name=name, folder=posixpath.basename(directory.path))
        filled = file.size or analysis.has_words("containing") and not analysis.has_words("empty")
        if filled and file.head.strip() in ("", "null"):
            yield format_issue("empty", name=name)
        yield from _find_format_issues(analysis, "contents", file.head)
        if re.search(ERROR_MESSAGE, file.head) and not analysis.has_words("errors?|lines"):
            yield format_issue("complained")
        for source, old in state.initial_files.items():
            same = (old.head, old.size) == (file.head, file.size) and file.size
            if same and not analysis.has_words(COPY_VERBS):
                yield format_issue("same", name=name, source=source)


def _was_edited_by_sed(name: str, state: TaskState) -> bool:
    parts = (command for record in state.records for command in get_commands(record))
    return any(p.program == "sed" and "-i" in p.arguments and name in p.operands for p in parts)


def _find_script_issues(
    analysis: TaskAnalysis, succeeded: list[ToolCallRecord], files: Files
) -> Iterator[str]:
    """A script that the task says to run, write or fix must have run."""
    for name, file in files.items():
        if not name.endswith((".sh", ".py")) or not analysis.has_words(RUN_VERBS):
            continue
        stem = posixpath.basename(name).rpartition(".")[0]
        runs = [
            record
            for record in succeeded
            for command in get_commands(record)
            if stem in (command.script or "")
            or (command.program == "python" and stem in command.text)
        ]
        if not runs and not analysis.has_words("(not|without|t) run\\w*"):
            yield format_issue("not_run", name=name)
        elif runs and analysis.has_words("prints?"):
            output = runs[-1].step.output
            if not output.strip() and not runs[-1].changed[1:]:
                yield format_issue("silent", name=name)
        if analysis.has_words("executable") and not file.executable:
            yield format_issue("not_executable", name=name)
    if analysis.expected and analysis.expected.lower() not in succeeded[-1].step.output.lower():
        yield format_issue("not_printed", value=analysis.expected)


def _extract_answer(analysis: TaskAnalysis, succeeded: list[ToolCallRecord]) -> str:
    """Returns the last output that a command computed."""
    for record in reversed(succeeded):
        if task_files.has_computed_output(record):
            is_negative = record.step.exit_code == 1 and analysis.is_yes_or_no
            output = re.sub(prompts.load_table("cues")["boilerplate"], "", record.step.output)
            return output.strip() or "no" * is_negative
    return ""


def _find_answer_issues(
    analysis: TaskAnalysis, succeeded: list[ToolCallRecord], inputs: Files
) -> Iterator[str]:
    answer = _extract_answer(analysis, succeeded)
    input_texts = [file.head.strip() for file in inputs.values()]
    if answer in ("", "null"):
        yield format_issue("no_output")
    elif analysis.has_words("decode|decrypt") and answer in input_texts:
        yield format_issue("undecoded")
    if not analysis.is_yes_or_no:
        yield from _find_format_issues(analysis, "answers", answer)


def _find_format_issues(analysis: TaskAnalysis, table: str, text: str) -> Iterator[str]:
    for words, pattern, hint in prompts.load_table("cues")[table]:
        if analysis.has_words(words) and not re.search(pattern, text):
            yield format_issue("misshapen", hint=hint)
