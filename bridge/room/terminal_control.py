"""Hands each terminal between the AI and one member, its driver. A member drives at most one."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from codriver.bridge.harness.events import Blocked
from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.events import Member
from codriver.bridge.room.limits import MAX_KEYSTROKE_BYTES
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.status import TerminalStatus
from codriver.bridge.room.terminal_screens import TerminalScreens
from codriver.bridge.views.text import format_exit_code
from codriver.errors import CodriverError
from codriver.sandbox.output import truncate_middle
from codriver.sandbox.protocol import MAIN_TERMINAL, CommandUpdate, TerminalError, TypedCommand
from codriver.sandbox.session import AsyncSandbox
from codriver.sandbox.terminal import DEFAULT_SIZE, Terminal

PROMPT_TIMEOUT_SECONDS = 2
MAX_ENDED_OUTPUT_CHARACTERS = 4000


class TerminalControl:
    def __init__(
        self, event_log: EventLog, sandbox: AsyncSandbox, screens: TerminalScreens
    ) -> None:
        self._event_log = event_log
        self._state = event_log.state
        self._terminals, self._network = sandbox.terminals, sandbox.network
        self._screens = screens
        self._firewall_queries: set[asyncio.Task[None]] = set()
        self._acquisitions: dict[str, asyncio.Task[None]] = {}
        self._handover_lock = asyncio.Lock()
        self._unreported_commands: dict[str, list[str]] = defaultdict(list)
        for name in (MAIN_TERMINAL, *sorted(self._state.terminals)):
            self._add_screen(self._terminals.open_terminal(name))
            screens.by_name[name].restore_output()
        self._terminals.on_open = self._record_opened
        self._terminals.on_command_end = self._record_command_ended

    def list_terminals(self) -> list[TerminalStatus]:
        return [
            TerminalStatus(
                name=name,
                command=terminal.command and self._event_log.redactor.redact_text(terminal.command),
                waiting=terminal.is_waiting,
                driver=self._state.drivers.get(name),
                input=self._state.inputs.get(name),
                rows=terminal.size[0],
                cols=terminal.size[1],
            )
            for name, terminal in self._terminals.by_name.items()
        ]

    def get_driven_terminal(self, member: Member) -> str | None:
        return next((name for name, it in self._state.drivers.items() if it.id == member.id), None)

    async def acquire_control(self, member: Member, name: str = MAIN_TERMINAL) -> None:
        """Opens terminal `name` if it is new, and releases any other that `member` drives."""
        async with self._handover_lock:
            driver = self._state.drivers.get(name)
            if driver and driver.id == member.id:
                raise RefusedError("You have the keyboard already. /release hands it back.")
            if driver and not member.owner:
                raise RefusedError(f"{driver.name} has the keyboard until they /release it.")
            if self._event_log.redactor.redact_text(name) != name:
                raise RefusedError("That name contains a secret or a redacted text.")
            terminal = _call_or_refuse(self._terminals.open_terminal, name)
            await self._end_drive(self.get_driven_terminal(member), member)
            await self._end_drive(name, member)
            acquisition = self._acquisitions[name] = asyncio.create_task(
                terminal.acquire_control(partial(self._record_command, member, name))
            )
            # Keys sent before the prompt would be lost. While the AI's command runs, they go
            # to that command, and the prompt comes when it ends.
            if not terminal.control_lock.locked():
                await asyncio.wait([acquisition], timeout=PROMPT_TIMEOUT_SECONDS)
            self._event_log.record_event(e.DriveStarted(member, name))

    async def release_control(self, member: Member, name: str | None = None) -> None:
        """By default, releases the terminal that `member` drives, or else the first driven one."""
        async with self._handover_lock:
            name = name or self.get_driven_terminal(member) or next(iter(self._state.drivers), "")
            driver = self._state.drivers.get(name)
            if driver is None:
                raise RefusedError("Nobody has the keyboard. /drive takes it.")
            if driver.id != member.id and not member.owner:
                raise RefusedError(f"Only {driver.name} or the owner may release the keyboard.")
            await self._end_drive(name, member)

    async def revoke_control(self, member: Member | None, by: Member | None = None) -> None:
        """Ends the drive of `member`, if any. `by` is None if the server caused it."""
        async with self._handover_lock:
            await self._end_drive(self.get_driven_terminal(member) if member else None, by)

    async def revoke_all(self, by: Member | None = None) -> None:
        for driver in list(self._state.drivers.values()):
            await self.revoke_control(driver, by)

    async def close_terminal(self, member: Member, name: str) -> None:
        async with self._handover_lock:
            _call_or_refuse(self._terminals.get_terminal, name)
            driver = self._state.drivers.get(name)
            if driver and driver.id != member.id and not member.owner:
                raise RefusedError(f"{driver.name} has the keyboard until they /release it.")
            await self._end_drive(name, member)
            await self._terminals.close_terminal(name)
            if name != MAIN_TERMINAL:
                self._screens.by_name.pop(name).close()
            self._event_log.record_event(e.TerminalClosed(member, name))

    def send_keys(self, member: Member, data: bytes, name: str | None = None) -> None:
        """By default, types in the terminal that `member` drives, or else answers a prompt."""
        default_name = next(iter(self._state.inputs), MAIN_TERMINAL)
        name = name or self.get_driven_terminal(member) or default_name
        is_prompt_pending = name in self._state.inputs
        terminal = self._require_control(member, name, is_prompt_pending)
        acquisition = self._acquisitions.get(name)
        if acquisition and acquisition.done() and not terminal.control_lock.locked():
            raise RefusedError("The sandbox has restarted. /release, then /drive for a new shell.")
        if len(data) > MAX_KEYSTROKE_BYTES:
            raise RefusedError(f"Paste at most {MAX_KEYSTROKE_BYTES} bytes at once; upload more.")
        if not is_prompt_pending:
            terminal.send_keys(data)
            return
        if b"\r" in data or b"\n" in data:
            self._event_log.record_event(e.InputGiven(member, name), self._find_task_id(name))
        terminal.answer_prompt(data)

    def resize_terminal(
        self, member: Member, rows: int, cols: int, name: str | None = None
    ) -> None:
        name = name or self.get_driven_terminal(member) or MAIN_TERMINAL
        size = min(max(rows, 2), 500), min(max(cols, 10), 1000)
        self._set_size(self._require_control(member, name), size)

    def write_note(self, text: str, name: str = MAIN_TERMINAL) -> None:
        """Shows `text` between commands, unless it would corrupt a program's screen."""
        terminal = self._terminals.by_name.get(name)
        if terminal and not terminal.command and name not in self._state.drivers:
            terminal.show_notice(text)

    async def wait_until_released(self, name: str = MAIN_TERMINAL) -> str | None:
        """Returns the commands that members ran in terminal `name` since the last call."""
        await self._event_log.wait_until(lambda: name not in self._state.drivers)
        return "\n".join(self._unreported_commands.pop(name, [])[-20:]) or None

    def _require_control(
        self, member: Member, name: str, is_prompt_pending: bool = False
    ) -> Terminal:
        driver = self._state.drivers.get(name)
        if driver and driver.id != member.id:
            raise RefusedError(f"{driver.name} has the keyboard.")
        if not driver and not is_prompt_pending:
            raise RefusedError("Take the keyboard with /drive first.")
        return _call_or_refuse(self._terminals.get_terminal, name)

    def _add_screen(self, terminal: Terminal) -> None:
        self._screens.add_screen(terminal).record_size()
        terminal.on_change = partial(self._handle_change, terminal)

    def _record_opened(self, terminal: Terminal) -> None:
        self._add_screen(terminal)
        self._event_log.record_event(e.TerminalOpened(terminal.name))

    def _record_command_ended(self, update: CommandUpdate) -> None:
        exit_code = update.result.exit_code if update.result else None
        output = truncate_middle(update.output, MAX_ENDED_OUTPUT_CHARACTERS)
        event = e.CommandEnded(update.terminal, update.command, exit_code, output)
        self._event_log.record_event(event)

    def _handle_change(self, terminal: Terminal) -> None:
        if terminal.name in self._state.inputs and not terminal.is_waiting:
            task_id = self._find_task_id(terminal.name)
            self._event_log.record_event(e.InputEnded(terminal.name), task_id)
        self._event_log.changed.notify_all()

    def _find_task_id(self, name: str) -> int | None:
        tasks = self._state.running_tasks.values()
        return next((task.number for task in tasks if task.terminal == name), None)

    def _set_size(self, terminal: Terminal, size: tuple[int, int]) -> None:
        if size != terminal.size:
            terminal.resize(*size)
            self._screens.by_name[terminal.name].record_size()
            self._event_log.changed.notify_all()

    def _record_command(self, member: Member, name: str, typed: TypedCommand) -> None:
        line = f"$ {typed.command[:300]}  ({format_exit_code(typed)})"
        self._unreported_commands[name].append(line)
        self._event_log.record_event(e.Ran(member, typed, name))
        query = asyncio.create_task(self._record_blocked_targets())
        self._firewall_queries.add(query)
        query.add_done_callback(self._firewall_queries.discard)

    async def _record_blocked_targets(self) -> None:
        """Otherwise these targets would be attributed to the AI's next call."""
        if targets := await self._network.collect_blocked_targets():
            self._event_log.record_event(Blocked(targets))

    async def _end_drive(self, name: str | None, by: Member | None) -> None:
        if name is None or name not in self._state.drivers:
            return
        terminal = self._terminals.get_terminal(name)
        if acquisition := self._acquisitions.pop(name, None):
            acquisition.cancel()
            await asyncio.wait([acquisition])
            # The release fails if the connection to the sandbox was lost.
            with suppress(CodriverError):
                if not acquisition.cancelled():
                    acquisition.result()
                await terminal.release_control()
        await asyncio.gather(*self._firewall_queries)
        # At a phone's width, programs would truncate the lines that the model reads.
        self._set_size(terminal, DEFAULT_SIZE)
        self._event_log.record_event(e.DriveEnded(by, self._state.drivers[name], name))


def _call_or_refuse(get_terminal: Callable[[str], Terminal], name: str) -> Terminal:
    try:
        return get_terminal(name)
    except TerminalError as error:
        raise RefusedError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None
