"""`codriver chat`: opens a room in this process, with the local user as its owner."""

import sys
from functools import partial

from codriver.bridge.adapters.mcp.local_socket import open_local_socket
from codriver.bridge.adapters.terminal.console import Console
from codriver.bridge.adapters.terminal.pipe import run_script
from codriver.bridge.adapters.terminal.prompt import ChatPrompt
from codriver.bridge.adapters.terminal.raw_terminal import attach_terminal
from codriver.bridge.change_notifier import ChangeNotifier
from codriver.bridge.concurrency import run_until_first_completes
from codriver.bridge.config import Settings
from codriver.bridge.room.commands import (
    CommandResponse,
    get_command_name,
    handle_message,
    submit_masked_value,
)
from codriver.bridge.room.permissions import OWNER, RefusedError
from codriver.bridge.room.room import Room
from codriver.bridge.room.status import RoomStatus
from codriver.bridge.views.text import format_status
from codriver.sandbox.protocol import MAIN_TERMINAL


async def run_chat(settings: Settings) -> None:
    async with Room.open(settings, settings.room) as room, open_local_socket(room):
        await LocalClient(room).run()


class LocalClient:
    def __init__(self, room: Room) -> None:
        self._room = room
        self._console = Console()
        self._prompt = ChatPrompt(self._handle_line, self._send_keys, self._submit_masked)
        self._printed_seq = room.start_seq
        self._entry_printed = ChangeNotifier()

    async def run(self) -> None:
        await run_until_first_completes(
            self._print_entries(), self._read_input(), self._room.wait_for_failure()
        )

    async def _print_entries(self) -> None:
        async for entry in self._room.follow_entries(self._printed_seq):
            self._console.print_entry(entry)
            self._prompt.set_input_request(self._room.state.input)
            self._printed_seq = entry.seq or self._printed_seq
            self._entry_printed.notify_all()

    async def _read_input(self) -> None:
        room = self._room
        await self._flush_entries()
        if any(task.is_paused for task in room.state.tasks.values()):
            self._console.print_text(format_status(room.get_status()))
        if sys.stdin.isatty():
            self._console.print_text(
                "Try /grant ai, then /ai !TASK. /help lists more; Ctrl-D leaves."
            )
            with room.track_presence(OWNER):
                await self._prompt.run()
        else:
            await run_script(
                self._send_message, room.wait_until_idle, self._get_status, self._console
            )
        await self._flush_entries()

    async def _get_status(self) -> RoomStatus:
        await self._flush_entries()
        return self._room.get_status()

    async def _send_message(self, line: str) -> CommandResponse:
        response = await handle_message(self._room, OWNER, line, rate_limited=False)
        await self._flush_entries()
        return response or CommandResponse("")

    async def _handle_line(self, line: str) -> CommandResponse:
        response = await self._send_message(line)
        self._console.print_response(response)
        if get_command_name(line) == "drive" and not response.refused:
            await self._drive_terminal()
        return response

    async def _submit_masked(self, prompt_id: str, value: str) -> CommandResponse:
        response = await submit_masked_value(self._room, OWNER, prompt_id, value)
        await self._flush_entries()
        self._console.print_response(response)
        return response

    def _send_keys(self, keys: bytes) -> None:
        try:
            self._room.send_keys(OWNER, keys)
        except RefusedError as refusal:
            self._console.print_error(str(refusal))

    async def _drive_terminal(self) -> None:
        room = self._room
        send, resize = partial(room.send_keys, OWNER), partial(room.resize_terminal, OWNER)
        terminal = room.terminal_control.get_driven_terminal(OWNER) or MAIN_TERMINAL
        control_lost = False
        with self._console.hold_output():
            try:
                await attach_terminal(room.follow_screen(terminal), send, resize)
            except RefusedError as refusal:
                self._console.print_error(str(refusal))
                control_lost = True
            await room.release_control_if_held(OWNER)
            await self._flush_entries()
        self._prompt.end_drive(control_lost=control_lost)

    async def _flush_entries(self) -> None:
        """Wait until every logged entry is printed, to keep the output in order."""
        seq = self._room.state.seq
        while self._printed_seq < seq:
            await self._entry_printed.wait()
