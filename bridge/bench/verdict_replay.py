"""Replays verdict cases through the product's loop and verifiers, with the configured reviewer."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, nullcontext
from typing import Any, NoReturn, cast

from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.bench.task_attempt import run_task_setup
from codriver.bridge.bench.task_file import BenchTask
from codriver.bridge.bench.verdict_cases import RecordedCase, ScriptedCase, VerdictCase
from codriver.bridge.config import Settings
from codriver.bridge.harness.result import Reason, Result
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.tools.failures import find_failures
from codriver.bridge.harness.verification.pipeline import VERIFIERS, verify_task
from codriver.bridge.harness.verification.verifier import VerificationContext
from codriver.bridge.models.protocol import Model, ModelCapabilities, ModelResponse
from codriver.bridge.run_config import build_run_config, create_reviewer, may_review
from codriver.bridge.setup.ollama_server import ensure_running
from codriver.errors import ServiceError
from codriver.sandbox.protocol import WORKSPACE, CommandResult, FileError, TaskSandbox
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.session import AsyncSandbox

# Starting a container is bound by the CPU, whereas a case mostly waits for the reviewer.
MAX_CONCURRENT_STARTS = 2


class Replay(Struct, frozen=True):
    id: str
    succeeded: bool
    result: Result


class ReplayedModel:
    """Gives a case's replies in order, and then repeats the last."""

    name = "replay"

    def __init__(self, responses: list[ModelResponse]) -> None:
        self._responses = responses

    async def get_capabilities(self) -> ModelCapabilities:
        return ModelCapabilities(supports_tools=True, context_tokens=1_000_000)

    async def generate_response(self, *_: Any, **__: Any) -> ModelResponse:
        return self._responses.pop(0) if self._responses[1:] else self._responses[0]


class RecordedSandbox:
    """The container of a recorded run no longer exists, so nothing in it can be inspected."""

    cwd, scope, redactor = WORKSPACE, (), Redactor()

    async def exec(self, *_: Any) -> CommandResult:
        return CommandResult(exit_code=None, output="")

    async def resolve_path(self, *_: Any, **__: Any) -> NoReturn:
        raise FileError("a recorded run has no files")

    read_bytes = resolve_path


async def replay_cases(
    settings: Settings, cases: Sequence[VerdictCase], job_count: int
) -> tuple[str | None, list[Replay]]:
    """Returns the reviewer's name, or None if there is none, and the replays in order."""
    job_slots, start_slots = asyncio.Semaphore(job_count), asyncio.Semaphore(MAX_CONCURRENT_STARTS)

    async def replay_case(case: VerdictCase) -> Replay:
        async with job_slots:
            if isinstance(case, RecordedCase):
                result = await _judge_recording(case, reviewer)
            else:
                result = await _run_script(settings, case, reviewer, start_slots)
        return Replay(str(case.id), case.succeeded, result)

    async with AsyncExitStack() as stack:
        reviewer = None
        if settings.review != "off":
            if not settings.review_model_url:
                await ensure_running(settings)
            stack.push_async_callback((model := create_reviewer(settings)).close)
            model.serializes_requests = job_count == 1
            reviewer = model if await may_review(settings, model) else None
        try:
            async with asyncio.TaskGroup() as group:
                jobs = [group.create_task(replay_case(case)) for case in cases]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
    return reviewer.name if reviewer else None, [job.result() for job in jobs]


async def _run_script(
    settings: Settings, case: ScriptedCase, reviewer: Model | None, start_slots: asyncio.Semaphore
) -> Result:
    config = replace(
        build_run_config(replace(settings, profile="capable")),
        open_reviewer=lambda _: nullcontext(reviewer),
    )
    model = cast(Model, ReplayedModel(case.build_responses()))
    async with AsyncExitStack() as stack:
        async with start_slots:
            sandbox = await stack.enter_async_context(AsyncSandbox(settings.build_sandbox_spec()))
            task = BenchTask(id=str(case.id), prompt=case.prompt, setup=case.setup, impossible=True)
            await run_task_setup(sandbox, task)
        result = await TaskRunner(model, sandbox, config).run_task(Task(case.prompt))
    assert isinstance(result, Result), "an unattended task never pauses"
    if result.reason is Reason.SANDBOX_ERROR:
        raise ServiceError(f"case `{case.id}`: {result.detail}")
    return result


async def _judge_recording(case: RecordedCase, reviewer: Model | None) -> Result:
    state = TaskState(task=Task(case.prompt), turn_budget=len(case.steps) + 1)
    for step in case.steps:
        command_result = CommandResult(exit_code=step.exit_code, output=step.output)
        failures = find_failures(step.arguments["command"], command_result)
        state.add_record(ToolCallRecord(step=step, failures=failures))
    context = VerificationContext(
        state,
        ModelResponse(text=case.report),
        cast(TaskSandbox, RecordedSandbox()),
        check_timeout=0,
        uses_native_calls=True,
        open_reviewer=lambda: nullcontext(reviewer),
    )
    return state.to_result(await verify_task(VERIFIERS, context))
