"""Refuses a small model's commands that would lose or fabricate data."""

import posixpath
import re
from collections.abc import Iterator

from codriver.bridge.harness.shell_syntax import LITERAL_OUTPUT_COMMANDS, parse_commands
from codriver.bridge.harness.small_model import cookbook, strict_evidence, task_analysis
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.tools.base import MalformedCall
from codriver.prompts import render_prompt


def validate_command(state: TaskState, line: str) -> None:
    """Raises MalformedCall with the first objection to the command `line`."""
    for rule in (
        _find_copied_values,
        _find_repeated_change,
        _find_overwritten_inputs,
        _find_fabricated_values,
    ):
        for objection in rule(state, line):
            raise MalformedCall(objection)


def _find_copied_values(state: TaskState, line: str) -> Iterator[str]:
    """The command uses an example's names or values instead of the task's."""
    is_retry = any(record.step.arguments.get("command") == line for record in state.records)
    known, used = _get_known_text(state), cookbook.find_literals(line)
    for recipe in cookbook.find_nearest_recipes(state.task.text):
        for word in sorted(cookbook.find_task_values(recipe) & used):
            # A plain word may be a coincidence.
            if word.lower() not in known and not (is_retry and word.isalpha()):
                yield render_prompt("coach.copied", word=word, text=state.task.text)


def _find_repeated_change(state: TaskState, line: str) -> Iterator[str]:
    """Moving or removing files a second time undoes the first."""
    for record in state.executed_records[-1:]:
        if record.step.arguments.get("command") == line and record.changed and not record.failures:
            yield render_prompt("coach.repeated")


def _find_overwritten_inputs(state: TaskState, line: str) -> Iterator[str]:
    """The command overwrites an input, or fixes one function and drops the others."""
    task = task_analysis.analyze_task(state.task.text)
    if task.has_words("rename|remove|delete|rewrite|overwrite|replace") or ">>" in line:
        return
    written = {
        posixpath.basename(path) for command in parse_commands(line) for path in command.writes
    }
    for name, file in state.initial_files.items():
        if posixpath.basename(name) in written and file.size and task.names.get(name) != "output":
            if task.is_question and not task.has_words(strict_evidence.CHANGE_VERBS):
                yield render_prompt("coach.overwrites", name=name)
            for defined in re.findall(r"(?m)^(?:def|class) (\w+)", file.head):
                if not re.search(rf"(def|class) {defined}\b", line):
                    yield render_prompt("coach.lost", name=name, defined=defined)


def _find_fabricated_values(state: TaskState, line: str) -> Iterator[str]:
    """The command writes a literal result that no output contained."""
    if not state.executed_records:
        return
    known = _get_known_text(state)
    for command in parse_commands(line):
        is_data = any(not path.endswith((".sh", ".py")) for path in command.writes)
        if command.program in LITERAL_OUTPUT_COMMANDS and is_data and "$" not in command.text:
            for word in re.findall(r"(?<![\\%])\b\w+", " ".join(command.operands)):
                if word.lower() not in known:
                    yield render_prompt("coach.invented", word=word)


def _get_known_text(state: TaskState) -> str:
    outputs = (record.step.output for record in state.executed_records)
    return " ".join([state.messages[0].content, *outputs]).lower()
