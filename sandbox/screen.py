"""Renders output that moves the cursor, with a terminal emulator. Plain output never needs it."""

import re
from contextlib import suppress
from functools import cache
from typing import Any

from codriver.sandbox.output import CURSOR_MOVEMENT, clean_output

# Raw output is retained up to this size. The emulator handles about 400 KB per second.
MAX_RETAINED_BYTES = 4 << 20
MAX_EMULATED_BYTES = 256 << 10

_REPEAT = re.compile(r"(.)\x1b\[(\d{1,3})b")
_ALTERNATE_SCREEN = re.compile(r"\x1b\[\?(?:1049|1047|47)[hl]")
# Sequences that do not change text, and that pyte misparses.
_IGNORED = re.compile(
    r"\x1b\[[<=>?][0-?]*[ -/]*[@-~]|\x1b\[[0-?]*(?:[mt]|[ -/]+[@-~])|\x1bP.*?\x1b\\"
)
_CLEAR = "\x1b[H\x1b[2J"


def render_screen(raw: bytes, rows: int, cols: int) -> str:
    """The text that a terminal of this size displays after `raw`."""
    screen = _emulate_terminal(raw[-MAX_EMULATED_BYTES:], rows, cols)
    return "\n".join(line.rstrip() for line in screen.display).rstrip("\n")


class OutputRenderer:
    """Collects one command's raw output, in case it moves the cursor."""

    def __init__(self) -> None:
        self._raw = bytearray()

    def feed(self, raw: bytes) -> None:
        if len(self._raw) <= MAX_RETAINED_BYTES:
            self._raw += raw

    def take_text(self, rows: int, cols: int) -> str | None:
        """The final state of every line, not redacted. None means that the cleaned text applies."""
        raw, self._raw = bytes(self._raw), bytearray()
        if len(raw) > MAX_RETAINED_BYTES or b"\x1b" not in raw:
            return None
        if not (movements := [match.start() for match in CURSOR_MOVEMENT.finditer(raw)]):
            return None
        # The cursor cannot reach a line that is more than one screen away.
        start, end = movements[0], movements[-1]
        for _ in range(rows):
            start = max(raw.rfind(b"\n", 0, start), 0)
            end = raw.find(b"\n", end) + 1 or len(raw)
        start += start > 0
        if end - start > MAX_EMULATED_BYTES:
            return None
        screen = _emulate_terminal(raw[start:end], rows, cols)
        screen.archive_display()
        text = "".join(screen.scrollback)
        text = text if raw[:end].endswith(b"\n") else text.rstrip("\n")
        return clean_output(raw[:start]) + text + clean_output(raw[end:])


def _emulate_terminal(raw: bytes, rows: int, cols: int) -> Any:
    import pyte

    screen = _define_screen_class()(cols, rows)
    # pyte has no alternate screen. Leaving one must not erase the last frame.
    text = _ALTERNATE_SCREEN.sub(
        lambda match: _CLEAR if match[0][-1] == "h" else f"\x1b[{rows}H",
        raw.decode(errors="replace"),
    )
    text = _REPEAT.sub(lambda match: match[1] * (int(match[2]) + 1), _IGNORED.sub("", text))
    stream = pyte.Stream(screen)
    for sequence in re.split(r"(?=\x1b)", text):
        # pyte raises for a sequence with surplus parameters, which a terminal ignores.
        with suppress(TypeError, AssertionError, UnboundLocalError):
            stream.feed(sequence)
    return screen


@cache
def _define_screen_class() -> Any:
    """Defined on first use, because importing pyte takes longer than most commands."""
    import pyte

    class ScrollbackScreen(pyte.Screen):
        """Retains the lines that scroll off or are cleared, and rejoins wrapped lines."""

        def __init__(self, cols: int, rows: int) -> None:
            self.scrollback: list[str] = []
            self._is_drawing = False
            super().__init__(cols, rows)

        def draw(self, data: str) -> None:
            self._is_drawing = True
            super().draw(data)
            self._is_drawing = False

        def index(self) -> None:
            # A line feed during `draw` is a soft wrap.
            vars(self.buffer[self.cursor.y])["is_wrapped"] = self._is_drawing
            top, bottom = self.margins or (0, self.lines - 1)
            if self.cursor.y == bottom:
                self.scrollback.append(self._format_line(top))
            super().index()

        def erase_in_display(self, how: int = 0, *args: Any, **kwargs: Any) -> None:
            if how in (2, 3):
                self.archive_display()
            super().erase_in_display(how)

        def archive_display(self) -> None:
            text = "".join(map(self._format_line, range(self.lines))).rstrip("\n")
            self.scrollback += [text + "\n"] * bool(text)

        def _format_line(self, row: int) -> str:
            line = self.buffer[row]
            text = "".join(line[col].data for col in range(max(line, default=-1) + 1))
            is_wrapped = vars(line).get("is_wrapped") and len(text.rstrip()) >= self.columns - 1
            return text if is_wrapped else text.rstrip() + "\n"

    return ScrollbackScreen
