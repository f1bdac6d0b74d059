"""The host side of the disk guard: starts the agent's monitor, and reports its actions."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from codriver.sandbox.output import printable
from codriver.sandbox.protocol import MAIN_TERMINAL, CommandResult, parse_size
from codriver.sandbox.rpc.connection import AgentConnection


class _DiskEvent(Struct):
    action: Literal["killed", "refused"]
    names: list[str]
    # The terminals whose foreground command was among the writers.
    terminals: list[str]
    free_bytes: int


class DiskGuard:
    def __init__(self, reserve: str, on_message: Callable[[str], None]) -> None:
        self._reserve, self._reserve_bytes = reserve, parse_size("disk_reserve", reserve)
        self._on_message = on_message
        # By terminal: the messages for its current command, or else for its next one.
        self._shell_messages: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=3))
        self._subscribers: dict[object, deque[str]] = {}
        self._cancel_callbacks: dict[str, Callable[[], None]] = {}
        self._cancelled_terminals: set[str] = set()

    def start_monitoring(self, connection: AgentConnection) -> None:
        if self._reserve_bytes:
            connection.send_request("guard_disk", self._reserve_bytes, on_event=self._handle_event)

    @contextmanager
    def watch_shell_command(self, terminal: str, cancel: Callable[[], None]) -> Iterator[None]:
        self._cancel_callbacks[terminal] = cancel
        self._cancelled_terminals.discard(terminal)
        try:
            yield
        finally:
            del self._cancel_callbacks[terminal]

    def annotate_shell_result(self, terminal: str, result: CommandResult) -> CommandResult:
        if terminal in self._cancelled_terminals:
            # 137 is bash's status for a process that SIGKILL ended.
            result = replace(result, exit_code=137, timed_out=False)
        return annotate_result(result, self._shell_messages[terminal])

    @contextmanager
    def collect_messages(self) -> Iterator[deque[str]]:
        key = object()
        self._subscribers[key] = deque(maxlen=3)
        try:
            yield self._subscribers[key]
        finally:
            del self._subscribers[key]

    def _handle_event(self, value: Any) -> None:
        event = msgspec.convert(value, _DiskEvent)
        names = " ".join(printable(", ".join(event.names)).split())[:100] or "a process"
        action = "killed" if event.action == "killed" else "refused an allocation by"
        message = (
            f"codriver: {action} {names} to keep the host's disk from filling: "
            f"{event.free_bytes >> 20:,} MB are free, and disk_reserve is {self._reserve}. "
            "Remove files, or lower --disk-reserve."
        )
        affected = self._cancel_callbacks.keys() & event.terminals
        for name in affected or {MAIN_TERMINAL, *self._shell_messages, *self._cancel_callbacks}:
            self._shell_messages[name].append(message)
        for messages in self._subscribers.values():
            messages.append(message)
        self._on_message(message)
        self._cancelled_terminals |= affected
        for name in affected:
            self._cancel_callbacks[name]()


def annotate_result(result: CommandResult, messages: deque[str]) -> CommandResult:
    """Moves `messages` to the result's `disk_error` and to the end of its `output`."""
    if not messages:
        return result
    error = "\n".join(dict.fromkeys(messages))
    messages.clear()
    separator = "\n" if result.output and not result.output.endswith("\n") else ""
    return replace(result, disk_error=error, output=f"{result.output}{separator}{error}\n")
