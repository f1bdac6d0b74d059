"""A command that keeps running between the calls that wait for it or type into it."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec.structs import replace

from codriver.sandbox.commands import CommandExecution
from codriver.sandbox.output import is_full_screen, truncate_middle
from codriver.sandbox.protocol import CommandResult, CommandUpdate, SandboxLost, TerminalError
from codriver.sandbox.rpc.connection import RemoteError
from codriver.sandbox.terminal import Terminal

MAX_INPUT_BYTES = 64 << 10
# The unread output that is kept of a command that outlasted its first call.
MAX_RETAINED_CHARACTERS = 20_000
# Programs such as top draw on the primary screen.
_CURSOR_POSITION = re.compile(rb"\x1b\[(?:\d+;\d+)?H")


class BackgroundCommand:
    def __init__(
        self,
        terminal: Terminal,
        execution: CommandExecution,
        run: Awaitable[CommandResult],
        on_end: Callable[[CommandUpdate], None],
    ) -> None:
        """`on_end` is called if the command ends while no call waits for it."""
        # Unique across restarts, since a stored task refers to it.
        self.id = os.urandom(8).hex()
        self.terminal, self.execution = terminal, execution
        self._on_end = on_end
        self._waiter_count = 0
        self._is_detached = self._uses_alternate_screen = self._has_drawn = False
        self._shows_screen = False
        self.task = asyncio.create_task(self._run_command(run))

    async def wait_for_update(
        self, text: str, wait: float, on_output: Callable[[str], None] | None, is_attended: bool
    ) -> CommandUpdate:
        """Types `text`, and waits until the command exits or reads, for at most `wait` seconds."""
        keys = text.replace("\r\n", "\n").replace("\n", "\r").encode(errors="replace")
        if len(keys) > MAX_INPUT_BYTES:
            raise TerminalError(f"text is {len(keys)} bytes; the limit is {MAX_INPUT_BYTES}")
        self._waiter_count += 1
        self.execution.on_output = on_output
        try:
            is_waiting = await self._exchange_input(keys, wait, is_attended)
            output = "" if self.task.done() else self.execution.take_output()
            # A program that has printed nothing since it drew still shows its screen.
            self._shows_screen = self._has_drawn or (self._shows_screen and not output)
            is_screen, self._has_drawn = self._shows_screen or self._uses_alternate_screen, False
            if is_screen and not self.task.done():
                output = await self.terminal.read_screen()
        finally:
            self._waiter_count -= 1
            self.execution.on_output = None
        if self.task.done():
            return self._build_update(self.task.result().output, self.task.result())
        self._is_detached = True
        is_waiting = is_waiting or self.terminal.is_waiting
        return replace(self._build_update(output), is_screen=is_screen, is_waiting=is_waiting)

    async def stop_command(self) -> None:
        if self.execution.request:
            self.execution.cancel()
        else:
            self.task.cancel()
        await asyncio.wait([self.task])

    async def stop_if_waiting(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the command to end, and kills it if it reads input."""
        if await self._exchange_input(b"", timeout, is_attended=False):
            await self.stop_command()

    async def _exchange_input(self, keys: bytes, wait: float, is_attended: bool) -> bool:
        """Returns whether the command waits for input."""
        if not self.execution.request:
            await self._wait_until(asyncio.ensure_future(self.execution.started.wait()), None)
        if self.task.done() or not (run_request := self.execution.request):
            return False
        if keys:
            self.execution.restart_timeout()
        request = run_request.connection.send_request(
            "input", self.terminal.name, run_request.request_id, is_attended, data=keys
        )
        try:
            # Even with no wait, the agent must have time to type the keys.
            await self._wait_until(asyncio.shield(request.completion), max(wait, 0.02))
        finally:
            request.cancel()
        if run_request.completion.done():
            await asyncio.wait([self.task])
            return False
        if isinstance(request.error, RemoteError):
            raise TerminalError(f"nothing was typed: {request.error}")
        await asyncio.shield(request.completion)
        return not request.cancelled

    async def _wait_until(self, future: asyncio.Future[Any], timeout: float | None) -> None:
        """Waits for `future` or the end of the command, then cancels `future`."""
        try:
            await asyncio.wait(
                [future, self.task], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            future.cancel()

    async def _run_command(self, run: Awaitable[CommandResult]) -> CommandResult:
        remove_watcher = self.terminal.add_watcher(self._track_drawing)
        try:
            result = await run
        except SandboxLost:
            if not self._is_detached:
                raise
            result = CommandResult(
                exit_code=None, output=self.execution.take_output(), shell_lost=True
            )
        finally:
            remove_watcher()
        if self._is_detached:
            output = truncate_middle(result.output, MAX_RETAINED_CHARACTERS, result.output_path)
            result = replace(result, output=output)
        if self._is_detached and not self._waiter_count:
            self._on_end(self._build_update(result.output, result))
        return result

    def _track_drawing(self, data: bytes) -> None:
        self._uses_alternate_screen = is_full_screen(data, self._uses_alternate_screen)
        self._has_drawn = self._has_drawn or bool(_CURSOR_POSITION.search(data))

    def _build_update(self, output: str, result: CommandResult | None = None) -> CommandUpdate:
        return CommandUpdate(
            command_id=self.id,
            command=self.execution.text,
            terminal=self.terminal.name,
            output=self.terminal.redactor.redact_text(output),
            result=result,
        )
