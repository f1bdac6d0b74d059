"""One terminal as people see it, and who controls its input."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec import Struct

from codriver.sandbox.output import (
    TerminalRedactionStream,
    is_full_screen,
    printable,
    truncate_middle,
)
from codriver.sandbox.protocol import WORKSPACE, SandboxError, TypedCommand
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.rpc import frames
from codriver.sandbox.rpc.connection import AgentConnection, PendingRequest
from codriver.sandbox.screen import render_screen

DEFAULT_SIZE = (40, 160)
ERASE_LINE = b"\r\x1b[K"
# Resets what an interrupted program may leave set: colours, cursor, mouse, paste, line drawing.
RESET_MODES = b"\x18\x1b[0m\x1b[?25h\x1b[?1;1000;1002;1003;1006;2004l\x1b(B\x0f"
# The recent output from which a screen is rendered.
MAX_REPLAY_BYTES = 128 << 10


class _TypedCommandEvent(Struct):
    command: str
    exit_code: int | None
    cwd: str


class Terminal:
    def __init__(self, name: str, connect: Callable[[], Awaitable[AgentConnection]]) -> None:
        self.name = name
        self.size = DEFAULT_SIZE
        self.cwd = WORKSPACE
        self.redactor = Redactor()
        self._redaction = TerminalRedactionStream(self.redactor)
        # The command from `run` or `start_command` that is running.
        self.command: str | None = None
        self._recent_output = bytearray()
        self._shell_request: PendingRequest | None = None
        self.connection: AgentConnection | None = None
        # Held by the driver: one command from `run`, or a person.
        self.control_lock = asyncio.Lock()
        # Called when `command` or `is_waiting` changes.
        self.on_change: Callable[[], None] = lambda: None
        self._prompt_id: int | None = None
        self._connect = connect
        self._watchers: list[Callable[[bytes], None]] = []
        self._foreground_request: PendingRequest | None = None
        self._driver_task: asyncio.Task[None] | None = None
        self._at_prompt = self._mid_line = self._is_full_screen = False

    @property
    def is_waiting(self) -> bool:
        """Whether `command` waits for input."""
        return self._prompt_id is not None

    def set_redactor(self, redactor: Redactor) -> None:
        self.redactor = self._redaction.redactor = redactor

    def open_shell(self, connection: AgentConnection) -> None:
        """Creates the PTY in the agent, unless it exists."""
        if not self._shell_request or self._shell_request.completion.done():
            self.connection = connection
            self._shell_request = connection.send_request(
                "open", self.name, self.cwd, on_data=self.show_output
            )
            self.resize(*self.size)

    async def connect_shell(self) -> AgentConnection:
        connection = await self._connect()
        self.open_shell(connection)
        return connection

    async def close_shell(self) -> None:
        """Kills the shell, its command and its jobs. The next use opens a new shell."""
        if self._foreground_request:
            self._foreground_request.cancel()
        async with self.control_lock:
            if self._shell_request:
                await self._shell_request.close()

    async def read_screen(self) -> str:
        raw = self.redactor.redact_bytes(bytes(self._recent_output[-MAX_REPLAY_BYTES:]))
        return self.redactor.redact_text(await asyncio.to_thread(render_screen, raw, *self.size))

    def add_watcher(self, callback: Callable[[bytes], None]) -> Callable[[], None]:
        self._watchers.append(callback)
        return lambda: self._watchers.remove(callback)

    def show_notice(self, text: str) -> None:
        self._start_new_line()
        line = _encode_text(self.redactor.redact_text(text))
        self._broadcast_output(b"\x1b[2m" + line + b"\x1b[0m\r\n")
        self.show_prompt()

    def send_keys(self, data: bytes) -> None:
        """Sends `data` to the foreground request, or discards it. A later request never gets it."""
        self._forward_keys(data, None)

    def answer_prompt(self, data: bytes) -> None:
        """Sends `data` to the running command's current input prompt, or discards it."""
        if self._prompt_id is not None:
            self._forward_keys(data, self._prompt_id)

    def set_prompt(self, prompt_id: int | None) -> None:
        """`prompt_id` identifies the running command's input prompt, or is None after it."""
        self._prompt_id = prompt_id
        self.on_change()

    def _forward_keys(self, data: bytes, prompt_id: int | None) -> None:
        # After a cancel the agent turns echo back on, which would show the rest of a password.
        if (request := self._foreground_request) and not request.cancelled:
            request.send_message("keys", self.name, prompt_id, data=data[: frames.CHUNK_BYTES])

    def resize(self, rows: int, columns: int) -> None:
        self.size = (min(max(rows, 2), 1000), min(max(columns, 2), 1000))
        if self.connection:
            self.connection.send_message(frames.SCREEN_ID, ["resize", self.name, *self.size])

    async def acquire_control(self, on_command: Callable[[TypedCommand], None]) -> None:
        """Returns once the person has the prompt."""
        self._on_command = on_command
        if self._driver_task:
            return
        await self.control_lock.acquire()
        try:
            connection = await self.connect_shell()
        except BaseException:
            self.control_lock.release()
            raise
        self._start_new_line()
        prompted = asyncio.Event()

        def handle_output(data: bytes) -> None:
            self.show_output(data)
            prompted.set()

        self._foreground_request = connection.send_request(
            "drive", self.name, on_data=handle_output, on_event=self._handle_typed_command
        )
        self._driver_task = asyncio.create_task(self._wait_for_release(self._foreground_request))
        self._driver_task.add_done_callback(lambda _: prompted.set())
        try:
            await prompted.wait()
        except asyncio.CancelledError:
            await self.release_control()
            raise

    async def release_control(self) -> None:
        if self._driver_task and self._foreground_request:
            self._foreground_request.cancel()
            await asyncio.shield(self._driver_task)

    @contextmanager
    def display_command(self, command: str, request: PendingRequest) -> Iterator[None]:
        """Shows the AI's command after the prompt, and lets people type into it."""
        if not self._at_prompt:
            self.show_prompt()
        self._at_prompt = False
        if self._watchers:
            lines = truncate_middle(self.redactor.redact_text(command).rstrip("\n"), 4000)
            self._broadcast_output(_encode_text(lines.replace("\n", "\n> ")) + b"\r\n")
        self._foreground_request, self.command = request, command
        self.on_change()
        try:
            yield
        finally:
            self.command = None
            self._finish_request(request)
            self.on_change()

    def show_output(self, data: bytes) -> None:
        """Redacts and displays output from the sandbox."""
        if redacted := self._redaction.feed(data):
            self._broadcast_output(redacted)

    def _broadcast_output(self, data: bytes) -> None:
        if self._at_prompt:
            self._at_prompt = False
            data = ERASE_LINE + data
        self._mid_line = not data.endswith(b"\n")
        self._is_full_screen = is_full_screen(data, self._is_full_screen)
        self._recent_output += data
        if len(self._recent_output) > 2 * MAX_REPLAY_BYTES:
            del self._recent_output[:-MAX_REPLAY_BYTES]
        for watcher in list(self._watchers):
            watcher(data)

    def show_prompt(self) -> None:
        if not self._foreground_request:
            self._start_new_line()
            cwd = self.redactor.redact_text(self.cwd)
            self._broadcast_output(b"\x1b[0;1;36mai@sandbox\x1b[0m:" + _encode_text(cwd) + b"# ")
            self._at_prompt = True

    async def _wait_for_release(self, request: PendingRequest) -> None:
        try:
            with suppress(SandboxError):
                await request.wait_for_result(dict)
        finally:
            self._driver_task = None
            self._finish_request(request)
            self.control_lock.release()

    def _handle_typed_command(self, event: Any) -> None:
        line = msgspec.convert(event, _TypedCommandEvent)
        self.cwd = line.cwd
        self._on_command(TypedCommand(line.command, line.exit_code))

    def _finish_request(self, request: PendingRequest) -> None:
        self._foreground_request = self._prompt_id = None
        if remainder := self._redaction.flush():
            self._broadcast_output(remainder)
        match request.completion.done() and request.completion.result():
            case {"cwd": str(cwd)}:
                self.cwd = cwd
        if request.cancelled or self._is_full_screen:
            mid_line = self._mid_line
            self._broadcast_output(RESET_MODES + b"\x1b[?1049l" * self._is_full_screen)
            self._mid_line = mid_line
        self.show_prompt()

    def _start_new_line(self) -> None:
        if self._at_prompt:
            self._broadcast_output(b"")
        elif self._mid_line:
            self._broadcast_output(b"\r\n")
        self._mid_line = False


def _encode_text(text: str) -> bytes:
    return printable(text).replace("\n", "\r\n").encode()
