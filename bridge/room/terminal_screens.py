"""Sends each terminal's redacted output to its viewers and to its recording."""

from collections.abc import AsyncGenerator
from contextlib import closing
from pathlib import Path

from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.screen_buffer import LEAVE_FULL_SCREEN, TAIL_BYTES, ScreenBuffer
from codriver.bridge.room.terminal_recording import TerminalRecording, list_recorded_terminals
from codriver.sandbox.output import TerminalRedactionStream, is_full_screen
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.terminal import RESET_MODES, Terminal


class TerminalScreen:
    def __init__(self, terminal: Terminal, recording: TerminalRecording, log: EventLog) -> None:
        self.recording, self.buffer = recording, ScreenBuffer(self._request_redraw)
        self._terminal, self._event_log = terminal, log
        # Also covers removed secrets and redacted texts, which the sandbox does not know.
        self._redaction = TerminalRedactionStream(log.redactor)
        self._remove_watcher = terminal.add_watcher(self._publish_output)

    def restore_output(self) -> None:
        """Shows the end of the recording, so that a server restart does not clear the screen."""
        if tail := self.recording.read_tail(TAIL_BYTES):
            ending = RESET_MODES + LEAVE_FULL_SCREEN * is_full_screen(tail, before=False) + b"\r\n"
            self.buffer.append_output(tail + ending)

    def record_size(self) -> None:
        self.recording.write_size(*self._terminal.size)

    def close(self) -> None:
        self._remove_watcher()
        self.buffer.close()
        self.recording.close()

    def _publish_output(self, data: bytes) -> None:
        self._redaction.redactor = self._event_log.redactor
        if data := self._redaction.feed(data):
            self.buffer.append_output(data)
            self.recording.write_frame("o", data)

    def _request_redraw(self) -> None:
        """Resizes twice, so that the driver's full-screen program redraws its screen."""
        if self._terminal.name in self._event_log.state.drivers:
            rows, cols = self._terminal.size
            self._terminal.resize(rows + 1, cols)
            self._terminal.resize(rows, cols)


class TerminalScreens:
    def __init__(self, home: Path, room_name: str, log: EventLog) -> None:
        self._home, self._room_name, self._event_log = home, room_name, log
        self.by_name: dict[str, TerminalScreen] = {}

    def add_screen(self, terminal: Terminal) -> TerminalScreen:
        recording = TerminalRecording(self._home, self._room_name, terminal.name)
        screen = self.by_name[terminal.name] = TerminalScreen(terminal, recording, self._event_log)
        return screen

    def follow_output(self, name: str) -> AsyncGenerator[bytes, None]:
        if name not in self.by_name:
            raise RefusedError("No terminal has that name. /terminals lists them.")
        return self.by_name[name].buffer.follow_output()

    def get_offset(self, name: str) -> int:
        """The end of the recording of terminal `name`, which need not be open."""
        if screen := self.by_name.get(name):
            return screen.recording.offset
        return TerminalRecording(self._home, self._room_name, name).offset

    def redact_output(self, redactor: Redactor) -> bool:
        """Also rewrites the recordings of closed terminals. True if any recording matched."""
        for screen in self.by_name.values():
            screen.buffer.redact_buffer(redactor)
        has_matched = False
        for name in list_recorded_terminals(self._home, self._room_name):
            with closing(TerminalRecording(self._home, self._room_name, name)) as recording:
                has_matched |= recording.redact_files(redactor)
        return has_matched

    def close(self) -> None:
        while self.by_name:
            self.by_name.popitem()[1].close()
