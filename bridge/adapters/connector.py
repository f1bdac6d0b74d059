"""The base class of chat adapters: reconnection, input ordering and event delivery."""

import asyncio
import errno
import logging
import os
import random
import re
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Coroutine
from contextlib import AsyncExitStack, aclosing
from typing import Any

from msgspec.structs import replace

from codriver.bridge.adapters.event_filter import (
    PROGRESS_EVENTS,
    EventFilter,
    convert_command_prefixes,
)
from codriver.bridge.room import commands
from codriver.bridge.room.commands import CommandResponse
from codriver.bridge.room.events import Entry, Member
from codriver.bridge.room.room import Room
from codriver.errors import ServiceError, UsageError
from codriver.sandbox.output import printable

logger = logging.getLogger(__name__)

MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 30
MAX_INITIAL_ATTEMPTS = 5
CONNECT_TIMEOUT = 60
# Operations start in order. A slow one, such as !undo, delays the next by at most this time.
ORDERING_TIMEOUT = 0.5
MAX_RESPONSES, MAX_UNGRANTED_RESPONSES = 20, 4
UNREACHABLE_ERRNOS = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT)
GREETING = "codriver is here. The owner starts with !grant ai. !help lists the commands."
PRIVATE_REPLY_NOTICE = "That is private, and this chat is not. Use the web room."
RECONNECT_GREETING = "codriver is back. It did not hear what was said while it was away."


class Connector(ABC):
    """A subclass implements connect, listen and send. An exception in one causes a reconnect."""

    max_progress_lines, max_message_lines = 5, 80
    # A credential that only one connection may use at a time.
    exclusive_token: str | None = None

    def __init__(self, network: str, channel_label: str, room_name: str) -> None:
        # `network` prefixes member ids. `channel_label` is the key of the stored delivery cursor.
        self.network, self.channel_label, self.room_name = network, channel_label, room_name
        # Set while the channel has a reader, so that no verdict is delivered to an empty one.
        self.audience = asyncio.Event()
        self._greeting = GREETING
        self._has_connected = False

    @abstractmethod
    async def connect(self, stack: AsyncExitStack) -> None:
        """Authenticate, and discard the backlog. Raise UsageError for wrong settings."""

    @abstractmethod
    async def listen(self) -> None:
        """Call `hear` for each new message from another user, until the connection ends."""

    @abstractmethod
    async def send(self, text: str, entry: Entry | None = None) -> None:
        """Send `text` to the channel. For a verdict, return only after the server confirms it."""

    async def whisper(self, member: Member, reply: CommandResponse) -> None:
        """Send `reply` to `member` alone. Override this if the network has private messages."""
        await self.send(f"to {member.name}: {PRIVATE_REPLY_NOTICE}")

    async def send_response(self, member: Member, reply: CommandResponse) -> None:
        if reply.secret or reply.file:
            await self.whisper(member, reply)
        else:
            await self.send(f"to {member.name}: {reply.text}")

    async def hear(self, member: Member, line: str, *, bot_name: str | None = None) -> None:
        """Pass a message to the room. One that starts with `bot_name:` is a command."""
        if bot_name and (command := parse_addressed_command(line, bot_name)):
            await self.run_in_order(member, commands.handle_command(self.room, member, *command))
        else:
            await self.run_in_order(member, commands.handle_message(self.room, member, line))

    async def run_in_order(
        self, member: Member, operation: Awaitable[CommandResponse | None]
    ) -> None:
        """Run a room operation for `member`, and queue its response."""

        async def await_response() -> None:
            if response := await operation:
                self.queue_response(member, response)

        task = self._operation_tasks.create_task(await_response())
        await asyncio.wait([task], timeout=ORDERING_TIMEOUT)

    def queue_response(self, member: Member, reply: CommandResponse) -> None:
        """Drop `reply` if the queue is full, so that a flood of refusals delays nothing else."""
        max_count = MAX_RESPONSES if self.room.is_granted(member) else MAX_UNGRANTED_RESPONSES
        # Other replies, such as !status, may quote a call.
        names_commands = reply.refused or reply.text.startswith("/")
        text = convert_command_prefixes(reply.text) if names_commands else reply.text
        if self._responses.qsize() < max_count:
            self._responses.put_nowait((member, replace(reply, text=printable(text))))

    def get_max_lines(self, entry: Entry | None) -> int:
        is_progress = entry and isinstance(entry.event, PROGRESS_EVENTS)
        return self.max_progress_lines if is_progress else self.max_message_lines

    def log_status(self, text: str, level: int = logging.WARNING) -> None:
        logger.log(level, "%s: %s", self.channel_label, printable(text))

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` concurrently with `listen`, until the connection ends."""
        return self._connection_tasks.create_task(coroutine)

    async def run(self, room: Room) -> None:
        self.room = room
        # Creates a new channel's cursor, so that verdicts from before it connects are delivered.
        room.get_cursor(self.channel_label)
        try:
            # A member's operation outlives the connection.
            async with asyncio.TaskGroup() as self._operation_tasks:
                await self._stay_connected()
        except ExceptionGroup as group:
            raise _find_root_cause(group) from None

    async def _stay_connected(self) -> None:
        failure_count = 0
        while True:
            started_at = time.monotonic()
            try:
                await self._serve_connection()
            except Exception as failure:
                error = _find_root_cause(failure)
            was_stable = time.monotonic() - started_at >= CONNECT_TIMEOUT * 2
            failure_count = 1 if was_stable else failure_count + 1
            message = printable(f"{self.channel_label}: {_describe_error(error)}")
            if not self._has_connected:
                if isinstance(error, ssl.SSLCertVerificationError):
                    raise UsageError(f"{message}. To trust that server, give --certificate FILE.")
                if isinstance(error, UsageError):
                    raise UsageError(message)
                if failure_count == MAX_INITIAL_ATTEMPTS:
                    raise ServiceError(f"{message}. Check the address, and whether it takes TLS.")
            delay = min(MIN_RETRY_SECONDS * 2 ** min(failure_count - 1, 10), MAX_RETRY_SECONDS)
            self.log_status(f"{_describe_error(error)}; trying again in {delay:g} s")
            await asyncio.sleep(delay * random.uniform(0.8, 1))

    async def _serve_connection(self) -> None:
        self.audience.clear()
        self._responses: asyncio.Queue[tuple[Member, CommandResponse]] = asyncio.Queue()
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await self.connect(stack)
            self._has_connected = True
            self.log_status(f"connected, for the room {self.room_name}", logging.INFO)
            async with asyncio.TaskGroup() as self._connection_tasks:
                self.spawn_task(self._relay_events())
                self.spawn_task(self._send_responses())
                await self.listen()
                raise ConnectionError("the server closed the connection")

    async def _relay_events(self) -> None:
        await self.audience.wait()
        self.event_filter = EventFilter(self.room.state, self.network)
        self.spawn_task(self.event_filter.watch_for_stops(self.room.follow_entries()))
        await self.send(self._greeting)
        self._greeting = RECONNECT_GREETING
        cursor = self.room.get_cursor(self.channel_label)
        async with aclosing(self.room.follow_entries(cursor)) as entries:
            async for entry in entries:
                await self.audience.wait()
                if text := self.event_filter.format_for_channel(entry):
                    await self.send(text, entry)
                    self.room.set_cursor(self.channel_label, entry.seq)

    async def _send_responses(self) -> None:
        while True:
            await self.send_response(*await self._responses.get())


def parse_addressed_command(line: str, bot_name: str) -> tuple[str, str] | None:
    """`NAME: stop` is a command, `NAME: !scan it` a task, and `NAME: why?` a question."""
    match = re.fullmatch(rf"{re.escape(bot_name)}[:,]\s*(.+)", line, re.DOTALL | re.IGNORECASE)
    if not match:
        return None
    word, argument = re.split(r"(?=[\s!]|\Z)", match[1], maxsplit=1)
    if any(command.name == word.lower() for command in commands.COMMANDS):
        return word.lower(), argument.strip()
    return commands.parse_command(match[1]) or ("ai", match[1].strip())


def _find_root_cause(error: BaseException) -> BaseException:
    """Unwrap exception groups, and certificate errors that a library has wrapped."""
    if isinstance(error, BaseExceptionGroup):
        return _find_root_cause(error.exceptions[0])
    inner: BaseException | None = error
    while inner and not isinstance(inner, ssl.SSLCertVerificationError):
        inner = inner.__cause__ or inner.__context__
    return inner if inner and not isinstance(error, UsageError) else error


def _describe_error(error: BaseException) -> str:
    # asyncio and aiohttp replace the system's error message with addresses and object reprs.
    if isinstance(error, OSError) and error.errno in UNREACHABLE_ERRNOS:
        return os.strerror(error.errno)
    return str(error) or type(error).__name__
