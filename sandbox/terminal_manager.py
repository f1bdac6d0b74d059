"""A sandbox's named terminals, and what they share: secrets, the disk guard and freezing."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from codriver.errors import UsageError
from codriver.sandbox.background_command import BackgroundCommand
from codriver.sandbox.disk_guard import DiskGuard
from codriver.sandbox.protocol import (
    MAIN_TERMINAL,
    CommandUpdate,
    SandboxError,
    SandboxLost,
    SandboxSpec,
    TerminalError,
)
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.rpc.connection import AgentConnection, PendingRequest, RemoteError
from codriver.sandbox.terminal import Terminal

MAX_TERMINALS = 16
MAX_ENDED_COMMANDS = 256
# Linux limits one environment variable to 128 KiB.
MAX_SECRET_BYTES = 100_000


class TerminalManager:
    def __init__(
        self,
        connect: Callable[[], Awaitable[AgentConnection]],
        spec: SandboxSpec,
        save_cwd: Callable[[], None],
    ) -> None:
        self.default_timeout, self.save_cwd = spec.timeout, save_cwd
        self._connect = connect
        self._main = Terminal(MAIN_TERMINAL, connect)
        self.by_name = {MAIN_TERMINAL: self._main}
        self.disk_guard = DiskGuard(spec.disk_reserve, self._main.show_notice)
        self.command_count = 0
        # By id, oldest first: the running commands from `start_command`, and recent ended ones.
        self.commands: dict[str, BackgroundCommand] = {}
        self.on_open: Callable[[Terminal], None] = lambda _: None
        # Called for a command that ends while no call waits for it.
        self.on_command_end: Callable[[CommandUpdate], None] = lambda _: None
        self._secrets: dict[str, str] = {}

    def get_terminal(self, name: str) -> Terminal:
        if name not in self.by_name:
            raise TerminalError(
                f"no terminal is named {name[:40]!r}; the terminals are {', '.join(self.by_name)}"
            )
        return self.by_name[name]

    def open_terminal(self, name: str, cwd: str | None = None) -> Terminal:
        """Returns terminal `name`, which is created if it is new. Its shell starts at first use."""
        if name in self.by_name:
            return self.by_name[name]
        if not re.fullmatch(r"[^\W_][\w.-]{0,31}", name, re.ASCII):
            raise TerminalError(
                "a terminal's name is a letter or digit, then up to 31 letters, digits, _, . or -"
            )
        if len(self.by_name) >= MAX_TERMINALS:
            raise TerminalError(
                f"the limit is {MAX_TERMINALS} terminals; use one of {', '.join(self.by_name)}, "
                "or /close one"
            )
        terminal = self.by_name[name] = Terminal(name, self._connect)
        terminal.cwd = cwd or terminal.cwd
        terminal.set_redactor(self._main.redactor)
        self.on_open(terminal)
        return terminal

    async def close_terminal(self, name: str) -> None:
        """Kills the terminal's processes. `main` stays, with a new shell."""
        terminal = self.get_terminal(name)
        await terminal.close_shell()
        if terminal is self._main:
            await terminal.connect_shell()
        else:
            self.by_name.pop(name, None)

    def add_command(self, command: BackgroundCommand) -> None:
        ended_ids = [key for key, other in self.commands.items() if other.task.done()]
        for key in ended_ids[:-MAX_ENDED_COMMANDS]:
            del self.commands[key]
        self.commands[command.id] = command

    def find_command(self, terminal: Terminal) -> BackgroundCommand | None:
        """The last command from `start_command` in `terminal`."""
        return next(
            (it for it in reversed(self.commands.values()) if it.terminal is terminal), None
        )

    async def wait_for_commands(self) -> None:
        """Call after the connection has closed, which ends every started command."""
        tasks = [it.task for it in self.commands.values() if it.execution.started.is_set()]
        await asyncio.gather(*tasks, return_exceptions=True)

    async def set_secrets(self, values: Mapping[str, str]) -> None:
        """Replaces the variables that new commands get, and that output is redacted for."""
        for name, value in values.items():
            if not (name.isascii() and name.isidentifier()):
                raise UsageError(f"the secret name {name!r} is not a valid shell variable name")
            if re.search("[\0\ud800-\udfff]", value):
                raise UsageError(f"the secret {name} contains a NUL or is not valid UTF-8")
        size = sum(len(f"{name}={value}".encode()) for name, value in values.items())
        if size > MAX_SECRET_BYTES:
            raise UsageError(f"the secrets total {size} bytes; the limit is {MAX_SECRET_BYTES}")
        self._secrets, redactor = dict(values), Redactor(values)
        for terminal in self.by_name.values():
            terminal.set_redactor(redactor)
        if self._main.connection:
            # The next agent gets them when it connects.
            with suppress(SandboxLost):
                await self.send_secrets(self._main.connection).wait_for_result(object)

    def send_secrets(self, connection: AgentConnection) -> PendingRequest:
        connection.redactor = self._main.redactor
        return connection.send_request("secrets", self._secrets)

    @asynccontextmanager
    async def freeze_processes(self) -> AsyncIterator[None]:
        """Stops every process in the container, and pauses the timeouts of running commands.

        Isolated processes and file requests work inside the block. `run` waits for its end.
        """
        connection, answered = await self._connect(), asyncio.Event()
        with connection.pause_timeouts():
            request = connection.send_request("freeze", on_event=lambda _: answered.set())
            request.completion.add_done_callback(lambda _: answered.set())
            try:
                await answered.wait()
                if isinstance(request.error, RemoteError):
                    raise SandboxError(f"cannot freeze the sandbox's processes: {request.error}")
                if request.error:
                    raise request.error
                yield
            finally:
                await request.close()
