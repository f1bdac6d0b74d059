"""Prints a room's events in a terminal or a pipe."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from codriver.bridge.harness import events as h
from codriver.bridge.room import events as e
from codriver.bridge.room.commands import CommandResponse
from codriver.bridge.views.text import (
    QUOTE,
    TaskLabels,
    format_entry,
    format_exit_code,
    quote_lines,
)
from codriver.sandbox.output import printable

BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "31", "32", "33", "36"
OUTCOME_COLOURS = {"verified": GREEN, "done": GREEN, "unconfirmed": YELLOW, "stopped": RED}
EVENT_COLOURS: dict[type, str] = {
    h.TurnStarted: DIM,
    h.CallStarted: CYAN,
    h.Nudged: YELLOW,
    h.Blocked: YELLOW,
    h.InputWanted: YELLOW,
    e.ApprovalAsked: YELLOW,
    e.QuestionAsked: YELLOW,
    e.TaskQueued: BOLD,
}


class Console:
    """A terminal gets colour and live output. A pipe gets each step once, when it has finished."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._stderr = stderr
        self._is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
        self._coloured = self._is_terminal and not os.environ.get("NO_COLOR")
        self._labels = TaskLabels()
        # The unfinished last line, once the running command has streamed anything.
        self._partial_line: str | None = None
        self._held_lines: list[tuple[str, str | None]] | None = None

    def print_entry(self, entry: e.Entry) -> None:
        if label := self._labels.track_entry(entry):
            # Live output of several tasks would interleave, so each step is printed at its end.
            self._end_line()
            self._partial_line = None
        match entry.event:
            case h.CallStreamed() if label:
                pass
            case h.CallStreamed(text) if self._is_terminal and self._held_lines is None:
                lines, _, self._partial_line = ((self._partial_line or "") + text).rpartition("\n")
                if lines:
                    self.print_text(quote_lines(lines))
            case h.CallFinished(step) if self._partial_line is not None:
                self._end_line()
                self._partial_line = None
                self.print_text(
                    f"still running in {step.terminal}" if step.running else format_exit_code(step)
                )
            case e.TaskEnded(result):
                self._partial_line = None
                self.print_text(format_entry(entry), OUTCOME_COLOURS[result.outcome])
            case event if line := format_entry(entry):
                self._end_line()
                self.print_text(label + line, EVENT_COLOURS.get(type(event)))

    def print_response(self, response: CommandResponse) -> None:
        if response.file:
            self._save_attachment(response.file.name, response.file.data)
        elif response.text:
            self.print_text(response.text, RED if response.refused else None)

    def print_error(self, text: str) -> None:
        self.print_text(text, RED)

    def _save_attachment(self, name: str, data: bytes) -> None:
        """Write to a new private file in the current directory, or to the pipe."""
        if not self._is_terminal:
            self.print_text(data.decode(errors="replace"))
            return
        requested_path = Path(Path(name).name)
        numbered = (
            requested_path.with_stem(f"{requested_path.stem}-{n}") if n else requested_path
            for n in count()
        )
        path = next(path for path in numbered if not os.path.lexists(path))
        try:
            with open(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb") as file:
                file.write(data)
            self.print_text(f"Saved as {path}")
        except OSError as error:
            self.print_error(f"Cannot save {path}: {error.strerror}")

    def print_text(self, text: str | None, colour: str | None = None) -> None:
        text = printable(text or "")
        if self._held_lines is not None:
            self._held_lines.append((text, colour))
            return
        if colour and self._coloured:
            text = f"\x1b[{colour}m{text}\x1b[m"
        print(text, file=sys.stderr if self._stderr else sys.stdout, flush=True)

    @contextmanager
    def hold_output(self) -> Iterator[None]:
        """Buffer lines while the sandbox's terminal is attached."""
        held_lines: list[tuple[str, str | None]] = []
        self._held_lines = held_lines
        try:
            yield
        finally:
            self._held_lines = None
            for text, colour in held_lines:
                self.print_text(text, colour)

    def _end_line(self) -> None:
        if self._partial_line:
            self.print_text(QUOTE + self._partial_line)
            self._partial_line = ""
