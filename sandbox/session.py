"""An open sandbox: starts its container through a backend, and reconnects to the agent."""

import asyncio
import functools
import os
import posixpath
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import aclosing, suppress
from pathlib import PurePath
from typing import Any, Self

from msgspec.structs import replace

from codriver.sandbox import commands, files
from codriver.sandbox.backends.registry import create_backend
from codriver.sandbox.disk_guard import annotate_result
from codriver.sandbox.output import printable
from codriver.sandbox.protocol import (
    MAIN_TERMINAL,
    CommandResult,
    FileStatus,
    SandboxError,
    SandboxSpec,
)
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.rpc.bundle import AGENT_DIRECTORY, build_agent_bundle
from codriver.sandbox.rpc.connection import AgentConnection
from codriver.sandbox.scope.network import SandboxNetwork
from codriver.sandbox.snapshots import Snapshots
from codriver.sandbox.terminal_commands import TerminalCommands
from codriver.sandbox.terminal_manager import TerminalManager


class AsyncSandbox(TerminalCommands):
    """Implements TaskSandbox, which documents the methods that the two share."""

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self.backend = create_backend(spec)
        self.directory = self.backend.state.path
        self.system = ""
        super().__init__(TerminalManager(self._ensure_connected, spec, self._save_cwd))
        self.terminal = self.terminals.get_terminal(MAIN_TERMINAL)
        self.set_secrets = self.terminals.set_secrets
        self.freeze_processes = self.terminals.freeze_processes
        self.network = SandboxNetwork(self.backend.firewall, spec)
        self.snapshots = Snapshots(self)
        self.scan_files = self.snapshots.scan_files
        self._disk_guard = self.terminals.disk_guard
        self._is_open = False
        # Held while the container starts or stops.
        self._lifecycle_lock = asyncio.Lock()

    @property
    def command_count(self) -> int:
        return self.terminals.command_count

    @property
    def redactor(self) -> Redactor:
        return self.terminal.redactor

    @property
    def scope(self) -> list[str]:
        return self.network.scope

    @property
    def recreated(self) -> bool:
        return self.backend.recreated

    @property
    def workspace_recreated(self) -> bool:
        return self.backend.workspace_recreated

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def start(self) -> None:
        if self._is_open:
            return
        self.backend.state.acquire_lock()
        self._is_open = True
        try:
            self.terminal.cwd = self.backend.state.load_cwd() or self.cwd
            await self.backend.prepare_start()
            await self._ensure_connected()
            await self.backend.finish_start()
        except BaseException:
            with suppress(SandboxError):
                await self.close()
            raise

    async def close(self) -> None:
        if self._is_open:
            self._is_open = False
            await run_uncancellable(self._shut_down())

    async def recreate(self) -> None:
        """Replaces the container with one from the image. Keeps /workspace and `directory`."""
        async with self._lifecycle_lock:
            await run_uncancellable(self._remove_container())
        await self._ensure_connected()

    def bind_terminal(self, name: str) -> "BoundSandbox":
        """Returns this sandbox as one task uses it: terminal `name` is its default."""
        return BoundSandbox(self, name)

    async def exec(self, command: str, timeout: float | None = None) -> CommandResult:
        execution = commands.CommandExecution(command, self._resolve_timeout(timeout))
        with self._disk_guard.collect_messages() as messages:
            result = await execution.run_isolated(await self._ensure_connected())
            return annotate_result(result, messages)

    async def stream_process(
        self, argv: Sequence[str], *, stdin: AsyncIterable[bytes] | None = None
    ) -> AsyncIterator[bytes]:
        """Yields an isolated process's raw stdout. Raises SandboxError if the process fails."""
        with self._disk_guard.collect_messages() as messages:
            try:
                chunks = commands.stream_process(await self._ensure_connected(), argv, stdin)
                async with aclosing(chunks):
                    async for chunk in chunks:
                        yield chunk
            except SandboxError as error:
                if not messages:
                    raise
                raise type(error)(f"{error}; {messages[-1]}") from None

    async def resolve_path(self, path: str) -> str:
        return await files.resolve_path(await self._ensure_connected(), path)

    async def write_file(self, path: str | PurePath, data: str | bytes) -> None:
        content = data.encode(errors="replace") if isinstance(data, str) else data
        await files.write_file(await self._ensure_connected(), os.fspath(path), content)

    async def read_bytes(
        self, path: str | PurePath, offset: int = 0, limit: int | None = None
    ) -> bytes:
        return await files.read_file(await self._ensure_connected(), os.fspath(path), offset, limit)

    async def read_file(self, path: str | PurePath) -> str:
        return (await self.read_bytes(path)).decode(errors="replace")

    async def stat_files(
        self, names: Iterable[str], start: str, below: str = ""
    ) -> dict[str, FileStatus]:
        return await files.stat_files(self, names, start, self.cwd, below, self.redactor)

    async def collect_blocked_targets(self) -> list[str]:
        return await self.network.collect_blocked_targets()

    def _save_cwd(self) -> None:
        self.backend.state.save_cwd(self.cwd)

    async def _ensure_connected(self) -> AgentConnection:
        """Starts the container if it is not running."""
        async with self._lifecycle_lock:
            if not self._is_open:
                raise SandboxError("the sandbox is closed; open it with `with` or start()")
            if not (self.terminal.connection and self.terminal.connection.is_alive):
                await run_uncancellable(self._start_agent())
            assert self.terminal.connection
            return self.terminal.connection

    async def _start_agent(self) -> None:
        connect = functools.partial(AgentConnection.open, bundle=build_agent_bundle())
        connection = await self.backend.start_container(await self.network.start(), connect)
        self.terminals.send_secrets(connection)
        hooks = (AGENT_DIRECTORY / "hooks.bash").read_bytes()
        start_request = connection.send_request("start", data=hooks)
        self.terminal.open_shell(connection)
        system = await start_request.wait_for_result(str)
        self.system = printable(system)[:200]
        self._disk_guard.start_monitoring(connection)
        self.terminal.show_prompt()

    async def _remove_container(self) -> None:
        if self.terminal.connection:
            await self.terminal.connection.close()
        await self.backend.remove_container()

    async def _shut_down(self) -> None:
        async with self._lifecycle_lock:
            try:
                self.backend.state.save_cwd(self.cwd)
                has_exited = self.terminal.connection and await self.terminal.connection.close()
                await self.terminals.wait_for_commands()
                if self.spec.name:
                    if not has_exited:
                        await self.backend.stop_container()
                    await self.network.stop()
                else:
                    await self.backend.remove_container_and_volume()
                    await self.network.remove()
                    self.backend.state.remove_directory()
            finally:
                self.backend.state.release_lock()


class BoundSandbox(TerminalCommands):
    """A sandbox with another default terminal. `kill_jobs` affects only this object's commands."""

    def __init__(self, sandbox: AsyncSandbox, terminal: str) -> None:
        super().__init__(sandbox.terminals, terminal)
        self._sandbox = sandbox

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sandbox, name)

    async def resolve_path(self, path: str) -> str:
        return await self._sandbox.resolve_path(self._join_cwd(path))

    async def write_file(self, path: str, data: str | bytes) -> None:
        await self._sandbox.write_file(self._join_cwd(path), data)

    async def read_bytes(self, path: str, offset: int = 0, limit: int | None = None) -> bytes:
        return await self._sandbox.read_bytes(self._join_cwd(path), offset, limit)

    async def stat_files(
        self, names: Iterable[str], start: str, below: str = ""
    ) -> dict[str, FileStatus]:
        return await files.stat_files(self._sandbox, names, start, self.cwd, below, self.redactor)

    def _join_cwd(self, path: str) -> str:
        """The agent resolves a relative path from the directory of `main`."""
        is_unchanged = self.default_terminal == MAIN_TERMINAL or path[:1] in ("", "~")
        return path if is_unchanged else posixpath.join(self.cwd, path)


async def reset_persistent_sandbox(spec: SandboxSpec) -> None:
    """Replaces a persistent sandbox's containers with ones from `spec`. /workspace is kept."""
    # An ephemeral sandbox validates the settings before anything is removed.
    async with AsyncSandbox(replace(spec, name=None, guarded=True)):
        pass
    backend = create_backend(spec)
    with backend.state.acquire_lock():
        await backend.reset_containers()
    async with AsyncSandbox(spec):
        pass


async def run_uncancellable(coroutine: Coroutine[Any, Any, None]) -> None:
    """Defers cancellation, because an interrupted backend leaves parts of a container behind."""
    task, cancellation = asyncio.ensure_future(coroutine), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from (None if task.cancelled() else task.exception())
    task.result()
