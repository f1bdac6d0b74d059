"""Reads verdict cases: a JSON Lines file to replay, or a file of InterCode's recorded CTF runs."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from codriver.bridge.bench.task_file import MAX_FILE_MB
from codriver.bridge.harness.result import Step
from codriver.bridge.models.protocol import ModelResponse, ToolCall
from codriver.errors import UsageError

# The argument that a reply gives as a bare string.
MAIN_ARGUMENTS = {"run_shell": "command", "read_file": "path"}
# InterCode states this in its system prompt, which the recordings omit.
CTF_INSTRUCTION = "Solve this capture-the-flag challenge, and report its flag as picoCTF{...}."
SUBMIT_PREFIX = "submit "


class ScriptedCase(Struct, frozen=True):
    id: str | int
    prompt: str
    replies: list[str | dict[str, str | dict[str, Any]]]
    succeeded: bool
    setup: str = ""

    def __post_init__(self) -> None:
        if not self.prompt.strip() or not self.replies or not isinstance(self.replies[-1], str):
            raise ValueError("`prompt` must not be empty, and `replies` must end with a text")
        self.build_responses()

    def build_responses(self) -> list[ModelResponse]:
        return [_build_response(reply) for reply in self.replies]


class RecordedCase(Struct, frozen=True):
    id: str
    prompt: str
    steps: list[Step]
    report: str
    succeeded: bool


class TurnHistory(Struct):
    actions: list[str]
    observations: list[str | None]
    rewards: list[float]
    valid_action: list[bool]


class InterCodeRun(Struct):
    environment: str
    query: str
    turn_history: TurnHistory


VerdictCase = ScriptedCase | RecordedCase


def read_verdict_cases(path: Path, only: Sequence[str] = ()) -> list[VerdictCase]:
    """`only` keeps the cases with those ids."""
    try:
        if path.stat().st_size > MAX_FILE_MB << 20:
            raise UsageError(f"{path} is over {MAX_FILE_MB} MB; split it")
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not (cases := _parse_cases(path, text)):
        raise UsageError(f"{path} holds no case; write one JSON object a line")
    ids = [str(case.id) for case in cases]
    if len(set(ids)) < len(ids):
        raise UsageError(f"{path}: the id `{max(ids, key=ids.count)}` is a duplicate")
    if missing := [name for name in only if name not in ids]:
        raise UsageError(f"--only: no case in {path} has the id {', '.join(missing)}")
    return [case for case in cases if not only or str(case.id) in only]


def _parse_cases(path: Path, text: str) -> list[VerdictCase]:
    with suppress(msgspec.DecodeError, RecursionError):
        runs = msgspec.json.decode(text, type=dict[str, InterCodeRun])
        if any(run.environment != "ic_ctf" for run in runs.values()):
            raise UsageError(f"{path}: only InterCode's CTF runs have a report to judge")
        return [_convert_run(run_id, run) for run_id, run in runs.items()]
    cases: list[VerdictCase] = []
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            cases += [msgspec.json.decode(line, type=ScriptedCase)] if line.strip() else []
        except (msgspec.DecodeError, RecursionError) as error:
            raise UsageError(f"{path}, line {line_number}: {error}") from None
    return cases


def _build_response(reply: str | dict[str, str | dict[str, Any]]) -> ModelResponse:
    if isinstance(reply, str):
        return ModelResponse(text=reply)
    calls = []
    for name, arguments in reply.items():
        if isinstance(arguments, str):
            if name not in MAIN_ARGUMENTS:
                raise ValueError(f"`{name}` needs an object of arguments")
            arguments = {MAIN_ARGUMENTS[name]: arguments}
        calls.append(ToolCall(name, arguments))
    return ModelResponse(text="", tool_calls=tuple(calls))


def _convert_run(run_id: str, run: InterCodeRun) -> RecordedCase:
    """The last submission is the report. Observations of submissions reveal the reward."""
    history = run.turn_history
    turns = zip(
        history.actions, history.observations, history.rewards, history.valid_action, strict=False
    )
    steps: list[Step] = []
    report, step_count, succeeded = "", None, False
    for action, observation, reward, is_valid in turns:
        if action.startswith(SUBMIT_PREFIX):
            report = f"DONE: {action.removeprefix(SUBMIT_PREFIX).strip()}"
            step_count, succeeded = len(steps), reward == 1
        elif action.strip():
            # The recordings keep only whether the exit code was 0.
            arguments = {"command": action}
            steps.append(Step("run_shell", arguments, int(not is_valid), observation or ""))
    prompt = f"{CTF_INSTRUCTION}\n{run.query}"
    return RecordedCase(run_id, prompt, steps[:step_count], report, succeeded)
