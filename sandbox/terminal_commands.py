"""The part of TaskSandbox that runs commands in terminals. The protocol documents the methods."""

import asyncio
from collections import deque
from collections.abc import Callable

from codriver.sandbox.background_command import BackgroundCommand
from codriver.sandbox.commands import CommandExecution
from codriver.sandbox.protocol import (
    MAIN_TERMINAL,
    WORKSPACE,
    CommandResult,
    CommandUpdate,
    TerminalError,
    TerminalInfo,
)
from codriver.sandbox.terminal import Terminal
from codriver.sandbox.terminal_manager import TerminalManager


class TerminalCommands:
    def __init__(self, terminals: TerminalManager, default_terminal: str = MAIN_TERMINAL) -> None:
        self.terminals, self.default_terminal = terminals, default_terminal
        self._command_indexes: deque[int] = deque(maxlen=10_000)
        self._running_commands: set[BackgroundCommand] = set()

    @property
    def cwd(self) -> str:
        terminal = self.terminals.by_name.get(self.default_terminal)
        return terminal.cwd if terminal else WORKSPACE

    async def run(
        self,
        command: str,
        timeout: float | None = None,
        *,
        on_output: Callable[[str], None] | None = None,
        on_input: Callable[[bool], bool] | None = None,
    ) -> CommandResult:
        timeout = self._resolve_timeout(timeout)
        execution = CommandExecution(command, timeout, on_output)
        terminal = self.terminals.open_terminal(self.default_terminal)
        if (previous := self.terminals.find_command(terminal)) and not previous.task.done():
            # The caller of `run` cannot type, so a command that waits for input would never end.
            await previous.stop_if_waiting(timeout)
            self._require_idle(terminal)
        return await self._execute_command(terminal, execution, on_input)

    async def start_command(
        self,
        command: str,
        terminal: str,
        wait: float,
        timeout: float | None = None,
        *,
        on_output: Callable[[str], None] | None = None,
        on_input: Callable[[bool], bool] | None = None,
        is_attended: bool = False,
    ) -> CommandUpdate:
        def handle_prompt(is_secret: bool) -> bool:
            if on_input:
                on_input(is_secret)
            return True

        execution = CommandExecution(command, timeout)
        target = self.terminals.open_terminal(terminal, self.cwd)
        self._require_idle(target)
        run = self._execute_command(target, execution, handle_prompt)
        started = BackgroundCommand(target, execution, run, self.terminals.on_command_end)
        self.terminals.add_command(started)
        self._running_commands.add(started)
        started.task.add_done_callback(lambda _: self._running_commands.discard(started))
        try:
            return await started.wait_for_update("", wait, on_output, is_attended)
        except asyncio.CancelledError:
            await started.stop_command()
            raise
        finally:
            if started.task.done():
                self.terminals.commands.pop(started.id, None)

    async def send_input(
        self,
        terminal: str,
        text: str,
        wait: float,
        *,
        on_output: Callable[[str], None] | None = None,
        is_attended: bool = False,
    ) -> CommandUpdate:
        command = self.terminals.find_command(self.terminals.get_terminal(terminal))
        if not command or (text and command.task.done()):
            raise TerminalError(f"no command is running in terminal {terminal}")
        return await command.wait_for_update(text, wait, on_output, is_attended)

    async def poll_command(self, command_id: str) -> CommandResult | None:
        if not (command := self.terminals.commands.get(command_id)):
            # It ran before a restart, or ended so long ago that its result was dropped.
            return CommandResult(exit_code=None, output="", shell_lost=True)
        return command.task.result() if command.task.done() else None

    def list_terminals(self) -> list[TerminalInfo]:
        return [
            TerminalInfo(it.name, it.command and it.redactor.redact_text(it.command), it.is_waiting)
            for it in self.terminals.by_name.values()
        ]

    async def read_screen(self, terminal: str) -> str:
        return await self.terminals.get_terminal(terminal).read_screen()

    async def kill_jobs(self, since: int = 0) -> None:
        """Kills what this object's commands started, from `command_count` == `since` on."""
        await asyncio.gather(*(command.stop_command() for command in self._running_commands))
        indexes = [index for index in self._command_indexes if index >= since]
        connection = self.terminals.get_terminal(MAIN_TERMINAL).connection
        if connection and connection.is_alive:
            await connection.send_request("kill_jobs", indexes).wait_for_result(object)

    def _resolve_timeout(self, timeout: float | None) -> float:
        return self.terminals.default_timeout if timeout is None else timeout

    def _require_idle(self, terminal: Terminal) -> None:
        if (command := self.terminals.find_command(terminal)) and not command.task.done():
            text = terminal.redactor.redact_text(command.execution.text)[:200]
            raise TerminalError(f"terminal {terminal.name} is still running `{text}`")

    async def _execute_command(
        self,
        terminal: Terminal,
        execution: CommandExecution,
        on_input: Callable[[bool], bool] | None,
    ) -> CommandResult:
        terminals, disk_guard = self.terminals, self.terminals.disk_guard
        async with terminal.control_lock:
            if terminals.by_name.get(terminal.name) is not terminal:
                raise TerminalError(f"terminal {terminal.name} was closed")
            connection, index = await terminal.connect_shell(), terminals.command_count
            terminals.command_count += 1
            self._command_indexes.append(index)
            with disk_guard.watch_shell_command(terminal.name, execution.cancel):
                result = await execution.run_in_shell(connection, terminal, index, on_input)
            result = disk_guard.annotate_shell_result(terminal.name, result)
            terminals.save_cwd()
        if result.disk_error and execution.on_output:
            execution.on_output(f"\n{result.disk_error}\n")
        return result
