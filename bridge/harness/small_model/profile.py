"""Selects the small-model profile, which adds examples, call validation and stricter verifiers."""

import posixpath
import re
from collections.abc import Mapping
from functools import partial

from codriver.bridge.harness.profile import ModelProfile
from codriver.bridge.harness.small_model import cookbook, strict_evidence, task_files
from codriver.bridge.harness.small_model.command_validation import validate_command
from codriver.bridge.harness.small_model.confidence import verify_confidence
from codriver.bridge.harness.small_model.task_analysis import analyze_task, find_file_names
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.tools.base import Tool, ToolContext
from codriver.bridge.harness.tools.overwrite_guard import guard_redirections
from codriver.bridge.harness.tools.shell import RunShell
from codriver.bridge.harness.verification import completion, evidence, review
from codriver.bridge.harness.verification.verifier import Verifier
from codriver.bridge.models.protocol import (
    SMALL_MODEL_PARAMETER_COUNT,
    Message,
    ModelCapabilities,
    ToolCall,
)
from codriver.prompts import load_table, render_prompt
from codriver.sandbox.protocol import FileStatus, TaskSandbox

MAX_MALFORMED_CALLS = 2
MAX_RESPONSE_TOKENS = 400
MAX_SOURCE_LINES = 30
WRONG_PATH_ERROR = "No such file|did not match|not a git|Not a directory|Failure writing"


def is_small_model(capabilities: ModelCapabilities) -> bool:
    return 0 < (capabilities.parameter_count or 0) < SMALL_MODEL_PARAMETER_COUNT


def select_profile(
    capabilities: ModelCapabilities,
    malformed_count: int,
    *,
    setting: str,
    thresholds: Mapping[str, float | None],
) -> ModelProfile:
    """`setting` is the user's `profile`, and `thresholds` is indexed by model name."""
    needs_guidance = is_small_model(capabilities) or malformed_count >= MAX_MALFORMED_CALLS
    if setting == "small" or (setting == "auto" and needs_guidance):
        return SmallModelProfile(capabilities, thresholds.get(capabilities.model_name))
    return ModelProfile(capabilities)


class SmallModelProfile(ModelProfile):
    max_output_length = 1000
    default_max_turns = 8
    is_basic = True
    uses_log_probability = True

    def __init__(self, capabilities: ModelCapabilities, threshold: float | None) -> None:
        super().__init__(capabilities)
        self.uses_native_calls = False
        self.max_response_tokens = None if capabilities.supports_thinking else MAX_RESPONSE_TOKENS
        overrides: dict[Verifier, list[Verifier]] = {
            completion.verify_not_blocked: [strict_evidence.verify_not_blocked],
            review.verify_by_review: [],
            evidence.verify_claim: [
                task_files.verify_file_constraints,
                strict_evidence.verify_work,
            ],
            completion.accept_claim: [partial(verify_confidence, threshold)],
        }
        self.verifiers = [new for old in self.verifiers for new in overrides.get(old, [old])]

    def build_preamble(self) -> list[Message]:
        turns = enumerate(load_table("coach")["opening"])
        opening = [Message("assistant" if index % 2 else "user", text) for index, text in turns]
        return [Message("system", render_prompt("coach.system")), *opening]

    def build_examples(self, state: TaskState) -> list[Message]:
        messages = []
        for recipe in reversed(cookbook.find_nearest_recipes(state.task.text)):
            notes = []
            if recipe.sample:
                name, _ = find_file_names(recipe.task)[0]
                notes.append(render_prompt("coach.head", name=name, lines=recipe.sample))
            messages += [
                Message("user", render_prompt("coach.example", text=recipe.task, notes=notes)),
                Message("assistant", "", (ToolCall(RunShell.name, {"command": recipe.command}),)),
            ]
        return messages

    async def stat_initial_files(self, state: TaskState, sandbox: TaskSandbox) -> task_files.Files:
        return await task_files.stat_task_files(state, sandbox)

    def describe_environment(self, state: TaskState, sandbox: TaskSandbox) -> list[str]:
        """Returns the locations and samples of the task's files. More would distract the model."""
        notes, text = [], state.task.text
        needs_samples = any(recipe.sample for recipe in cookbook.find_nearest_recipes(text)[:2])
        for name, file in list(state.initial_files.items())[:4]:
            if analyze_task(text).search_directory and not name.startswith("/"):
                notes.append(render_prompt("coach.found_at", name=name, path=file.path))
            is_text = (
                not file.is_directory and file.head.replace("\n", "").expandtabs().isprintable()
            )
            if needs_samples and is_text:
                lines = _sample_lines(name, file, text)
                notes.append(render_prompt("coach.head", name=name, lines=lines))
        return notes

    async def validate_call(self, tool: Tool, context: ToolContext) -> None:
        if isinstance(tool, RunShell):
            validate_command(context.state, tool.command)
            # A small model writes files with redirections instead of the file tool.
            await guard_redirections(context, tool.command)

    async def build_feedback(self, state: TaskState, sandbox: TaskSandbox) -> list[str]:
        record = state.records[-1]
        if not record.ran or state.pending_calls:
            return await super().build_feedback(state, sandbox)
        files = await task_files.stat_task_files(state, sandbox)
        if record.failures:
            return [*_describe_locations(state, files), render_prompt("coach.failed")]
        paths = [posixpath.relpath(path, state.start_directory) for path in record.changed]
        notes = [render_prompt("coach.changed", paths=paths)] if paths else []
        if issue := next(strict_evidence.find_issues(state, files), None):
            objection = render_prompt("coach.doubted", doubt=issue)
            # After a repeated objection, a small model repeats its command.
            if not any(objection in message.content for message in state.messages):
                return [*notes, objection]
        return [*notes, render_prompt("coach.finish")]


def _sample_lines(name: str, file: FileStatus, task: str) -> list[str]:
    lines = [line[:200] for line in file.head.splitlines()]
    if name.endswith((".py", ".sh")):
        return lines[:MAX_SOURCE_LINES]
    if name.endswith(".json"):
        return [" ".join(file.head.split())[:200]]
    if name.endswith(".csv") and lines and not re.search(r"(^|,)[\d.]+(,|$)", lines[0]):
        # A small model cannot count columns.
        lines[0] = ",".join(f"{n}:{title}" for n, title in enumerate(lines[0].split(","), 1))
        return lines[:2]
    words = set(re.findall(r"\w{4,}", task.lower()))
    named = [line for line in lines if words & set(re.findall(r"\w+", line.lower()))]
    return named[:2] or lines[:2]


def _describe_locations(state: TaskState, files: task_files.Files) -> list[str]:
    """After a command with a wrong path, returns the actual locations of the task's files."""
    if not re.search(WRONG_PATH_ERROR, state.records[-1].step.output):
        return []
    names = analyze_task(state.task.text).names
    notes = [
        render_prompt("coach.make_folder", name=name)
        for name, role in names.items()
        if role == "output" and name not in files and "." not in name
    ]
    for name, file in list(files.items())[:4]:
        if file.is_directory and file.head:
            notes.append(render_prompt("coach.listing", name=name, entries=file.head.splitlines()))
        elif name in state.records[-1].step.output:
            notes.append(render_prompt("coach.found_at", name=name, path=file.path))
    return notes
