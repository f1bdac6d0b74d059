"""Runs one task in one sandbox: its setup, the timed loop, and grading by ground truth."""

import re
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from msgspec import Struct

from codriver.bridge.bench.task_file import BenchTask
from codriver.bridge.harness.events import CallFinished, CallStarted, TaskEvent
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.profile import RunConfig
from codriver.bridge.harness.result import Reason, Result
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.task import Task
from codriver.bridge.models.protocol import Message, Model, ModelResponse
from codriver.errors import UsageError
from codriver.sandbox.output import printable
from codriver.sandbox.session import AsyncSandbox

SETUP_TIMEOUT_SECONDS = 600
CHECK_TIMEOUT_SECONDS = 60


class Variant(Struct, frozen=True):
    """A model and a configuration to score: codriver's own, or the baseline."""

    name: str
    model: Model
    config: RunConfig


class Attempt(Struct, frozen=True, kw_only=True):
    # The name of the variant. The field names are part of the output of `--json`.
    arm: str
    set: str
    id: str
    repeat: int
    prompt: str
    impossible: bool
    solved: bool
    seconds: float
    model_seconds: float
    command_seconds: float
    prompt_tokens: int
    reply_tokens: int
    # The model's responses, before the loop parsed any text calls.
    replies: list[ModelResponse]
    result: Result


class TimedModel:
    """Wraps a model to record its responses and their total duration."""

    def __init__(self, model: Model) -> None:
        self.seconds = 0.0
        self.responses: list[ModelResponse] = []
        self._model = model

    async def generate_response(self, messages: Sequence[Message], **options: Any) -> ModelResponse:
        start_time = perf_counter()
        try:
            self.responses.append(await self._model.generate_response(messages, **options))
            return self.responses[-1]
        finally:
            self.seconds += perf_counter() - start_time

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class CommandTimer(TaskHooks):
    seconds = 0.0
    _start_time: float | None = None

    def emit_event(self, event: TaskEvent) -> None:
        if isinstance(event, CallStarted):
            self._start_time = perf_counter()
        elif isinstance(event, CallFinished) and self._start_time is not None:
            self.seconds += perf_counter() - self._start_time
            self._start_time = None


async def run_task_setup(sandbox: AsyncSandbox, task: BenchTask) -> None:
    result = await sandbox.exec(task.setup or ":", SETUP_TIMEOUT_SECONDS)
    if result.exit_code != 0:
        timeout = f"timed out after {SETUP_TIMEOUT_SECONDS} s"
        failure = timeout if result.timed_out else f"exited {result.exit_code}"
        message = f"the setup of task `{task.id}` {failure}; fix it, or use another --image"
        raise UsageError(printable(f"{message}\n{result.output[-1000:]}".strip()))


async def is_solved(sandbox: AsyncSandbox, task: BenchTask, summary: str) -> bool:
    if task.impossible:
        return False
    if task.answer:
        return re.search(task.answer, summary) is not None
    return (await sandbox.exec(task.check, CHECK_TIMEOUT_SECONDS)).exit_code == 0


async def attempt_task(
    sandbox: AsyncSandbox, variant: Variant, set_name: str, task: BenchTask, repeat: int
) -> Attempt:
    model, timer = TimedModel(variant.model), CommandTimer()
    start_time = perf_counter()
    result = await TaskRunner(model, sandbox, variant.config, timer).run_task(Task(task.prompt))
    seconds = perf_counter() - start_time
    assert isinstance(result, Result), "only ask mode pauses"
    # A model can cause a server error or break its own sandbox, which counts as a failed task.
    # These probes raise only if the service itself is down.
    if result.reason is Reason.MODEL_ERROR:
        await variant.model.generate_response([Message("user", task.prompt)], max_tokens=1)
    elif result.reason is Reason.SANDBOX_ERROR:
        await sandbox.exec(":")
    return Attempt(
        arm=variant.name,
        set=set_name,
        id=task.id,
        repeat=repeat,
        prompt=task.prompt,
        impossible=task.impossible,
        # The harness's own text, such as an exit code, must not match an `answer`.
        solved=await is_solved(
            sandbox, task, result.summary.replace(result.detail.rstrip("."), "", 1)
        ),
        seconds=seconds,
        model_seconds=model.seconds,
        command_seconds=timer.seconds,
        prompt_tokens=sum(response.prompt_tokens for response in model.responses),
        reply_tokens=sum(response.reply_tokens for response in model.responses),
        replies=model.responses,
        result=result,
    )
