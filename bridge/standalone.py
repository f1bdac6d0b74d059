"""Runs one task without a room, for `codriver run` and the Python API."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from typing import NamedTuple

from msgspec.structs import replace

from codriver.bridge.config import Settings
from codriver.bridge.harness.events import TaskEvent
from codriver.bridge.harness.result import Reason, Result, build_stopped_result
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.task import Task
from codriver.bridge.models.protocol import Model
from codriver.errors import ServiceError
from codriver.sandbox.session import AsyncSandbox

SLOW_IMPORTS = (
    "codriver.bridge.services",
    "codriver.bridge.run_config",
    "codriver.bridge.harness.runner",
    "jinja2",
)


class Continuation(NamedTuple):
    """The saved state of an earlier task, and the order that continues it, which may be empty."""

    state: TaskState
    order: str


@asynccontextmanager
async def open_model_in_background(settings: Settings) -> AsyncIterator[Awaitable[Model]]:
    """Importing the model's libraries takes about as long as starting a container."""

    async def load_model() -> Model:
        for module in SLOW_IMPORTS:
            await asyncio.to_thread(import_module, module)
        from codriver.bridge.services import open_model

        return await stack.enter_async_context(open_model(settings))

    async with AsyncExitStack() as stack:
        pending_model = asyncio.create_task(load_model())
        try:
            yield pending_model
        finally:
            pending_model.cancel()
            await asyncio.gather(pending_model, return_exceptions=True)


async def run_standalone_task(
    settings: Settings,
    pending_model: Awaitable[Model],
    sandbox: AsyncSandbox,
    task: Task,
    on_event: Callable[[TaskEvent], None] | None,
    on_interrupt: Callable[[Result], None] | None = None,
    *,
    on_state: Callable[[TaskState], None] | None = None,
    continuation: Continuation | None = None,
) -> Result:
    """When cancelled, stops the task and passes its partial result to `on_interrupt`."""
    try:
        model = await pending_model
    except ServiceError as error:
        budget = settings.max_turns or 0
        return build_stopped_result(Reason.MODEL_ERROR, str(error), iteration_budget=budget)
    from codriver.bridge.harness.hooks import TaskHooks
    from codriver.bridge.harness.runner import TaskRunner
    from codriver.bridge.harness.tools.base import Tool
    from codriver.bridge.harness.tools.mcp_client import McpClient
    from codriver.bridge.run_config import build_run_config

    mcp_client = McpClient(settings.mcp, sandbox, logging.getLogger(__name__).warning)

    class EventForwarder(TaskHooks):
        def emit_event(self, event: TaskEvent) -> None:
            if on_event:
                on_event(event)

        async def load_tools(self) -> Sequence[type[Tool]]:
            return await mcp_client.load_tools()

        def save_state(self, state: TaskState) -> None:
            if on_state:
                on_state(state)

    task = replace(task, notes=tuple(sandbox.network.get_notes()))
    runner = TaskRunner(model, sandbox, build_run_config(settings), EventForwarder())
    running = asyncio.create_task(
        runner.continue_task(*continuation, notes=task.notes, checks=task.checks)
        if continuation
        else runner.run_task(task)
    )
    try:
        result = await asyncio.shield(running)
    except asyncio.CancelledError:
        runner.stop_task(Reason.INTERRUPTED, "a signal interrupted it")
        partial_result = await running
        if on_interrupt and isinstance(partial_result, Result):
            on_interrupt(partial_result)
        raise
    finally:
        await mcp_client.close()
    assert isinstance(result, Result), "only a room requests approval"
    return result
