"""codriver from Python. The blocking names are a thin wrapper over the async ones."""

import asyncio
import functools
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from contextlib import nullcontext
from pathlib import PurePath
from typing import Any, Self, TypeVar

from codriver.bridge import config
from codriver.bridge.harness.events import TaskEvent
from codriver.bridge.harness.result import Result
from codriver.bridge.harness.task import parse_task
from codriver.bridge.standalone import open_model_in_background, run_standalone_task
from codriver.errors import UsageError
from codriver.sandbox.protocol import CommandResult
from codriver.sandbox.session import AsyncSandbox

T = TypeVar("T")
# These cannot apply to a running sandbox, and ignoring them would give a task the wrong scope.
SANDBOX_SETTINGS = ("allow", "scope_file", "network")


def open_sandbox(
    image: str | None = None,
    allow: Sequence[str] | None = None,
    name: str | None = None,
    **settings: Any,
) -> AsyncSandbox:
    """For `async with`. A sandbox with a name is persistent; any other is ephemeral."""
    return AsyncSandbox(config.load(image=image, allow=allow, **settings).build_sandbox_spec(name))


async def run_task_async(
    task: str,
    sandbox: AsyncSandbox | None = None,
    model: str | None = None,
    model_url: str | None = None,
    checks: Sequence[str] = (),
    on_event: Callable[[TaskEvent], None] | None = None,
    **settings: Any,
) -> Result:
    """Runs one task, in an ephemeral sandbox unless `sandbox` is given."""
    loaded = config.load(model=model, model_url=model_url, **settings)
    parsed_task = parse_task(task, [checks] if isinstance(checks, str) else checks)
    if sandbox and (conflicts := settings.keys() & SANDBOX_SETTINGS):
        raise UsageError(f"the sandbox is running; give `{min(conflicts)}` when you create it")
    async with (
        open_model_in_background(loaded) as pending_model,
        nullcontext(sandbox) if sandbox else AsyncSandbox(loaded.build_sandbox_spec()) as sandbox,
    ):
        return await run_standalone_task(loaded, pending_model, sandbox, parsed_task, on_event)


class Sandbox:
    """A container with one persistent shell, started immediately. Use `with`, or call `close`."""

    def __init__(
        self,
        image: str | None = None,
        allow: Sequence[str] | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        self._sandbox = sandbox = open_sandbox(image, allow, name, **settings)
        _exit_on_sigterm()
        _run_blocking(sandbox.start())
        self._finalizer = weakref.finalize(self, _close_sandbox, sandbox)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._finalizer()

    def run(self, command: str, timeout: float | None = None) -> CommandResult:
        """In the shared shell, whose directory, variables and jobs persist between calls."""
        return _run_blocking(self._open_sandbox.run(command, timeout))

    def exec(self, command: str, timeout: float | None = None) -> CommandResult:
        """In a new process in /workspace, independent of the shell's state."""
        return _run_blocking(self._open_sandbox.exec(command, timeout))

    def write_file(self, path: str | PurePath, content: str | bytes) -> None:
        _run_blocking(self._open_sandbox.write_file(path, content))

    def read_file(self, path: str | PurePath) -> str:
        return _run_blocking(self._open_sandbox.read_file(path))

    def read_bytes(self, path: str | PurePath) -> bytes:
        return _run_blocking(self._open_sandbox.read_bytes(path))

    def snapshot(self, name: str | None = None) -> str:
        return _run_blocking(self._open_sandbox.snapshots.take(name))

    def restore(self, mark: str) -> list[str]:
        """Returns the paths that it changed."""
        return _run_blocking(self._open_sandbox.snapshots.restore(mark))

    @property
    def _open_sandbox(self) -> AsyncSandbox:
        if not self._finalizer.alive:
            raise UsageError("this sandbox is closed; create a new one")
        return self._sandbox


def run_task(
    task: str,
    sandbox: Sandbox | None = None,
    model: str | None = None,
    model_url: str | None = None,
    checks: Sequence[str] = (),
    on_event: Callable[[TaskEvent], None] | None = None,
    **settings: Any,
) -> Result:
    """The blocking `run_task_async`. `on_event` is called from another thread."""
    _exit_on_sigterm()
    async_sandbox = sandbox._open_sandbox if sandbox else None
    coroutine = run_task_async(task, async_sandbox, model, model_url, checks, on_event, **settings)
    return _run_blocking(coroutine)


@functools.cache
def _get_event_loop() -> asyncio.AbstractEventLoop:
    """Runs in its own thread, to read terminals between calls and beside a notebook's loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="codriver", daemon=True).start()
    return loop


def _run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    finished = threading.Event()

    async def await_coroutine() -> T:
        try:
            return await coroutine
        finally:
            finished.set()

    future = asyncio.run_coroutine_threadsafe(await_coroutine(), _get_event_loop())
    try:
        return future.result()
    except (KeyboardInterrupt, SystemExit):
        # Wait for the coroutine to kill its command or remove its container.
        future.cancel()
        finished.wait(15)
        raise


def _exit_on_sigterm() -> None:
    """The default action of SIGTERM skips clean-up. An existing handler is not replaced."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))


def _close_sandbox(sandbox: AsyncSandbox) -> None:
    if threading.current_thread().name == "codriver":
        # The garbage collector may run in the loop's own thread, which must not block.
        asyncio.run_coroutine_threadsafe(sandbox.close(), _get_event_loop())
    else:
        _run_blocking(sandbox.close())
