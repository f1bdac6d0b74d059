"""Terminal bytes as text that is clean, bounded and safe to show. The agent uses this too."""

from __future__ import annotations

import bisect
import itertools
import re
import unicodedata

from codriver.sandbox.redaction import Redactor

# The directory in the container that holds the full output of recent commands.
OUTPUT_DIRECTORY = "/run/codriver"
# A command's output is truncated above this size.
MAX_OUTPUT_BYTES = 16 << 20
# A longer line is cleaned in chunks.
MAX_LINE_BYTES = 1 << 20

_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?"
)
_TO_FIRST_COLUMN = re.compile(rb"\x1b\[[01]?G")
_LINE_ERASED = re.compile(rb"\r\x1b\[0?K|\x1b\[2K")
# Moves the cursor or shifts text, other than to the first column.
CURSOR_MOVEMENT = re.compile(rb"\x1b(?:\[[0-9;]*[@A-FHLMPXbdefu`]|\[(?:[2-9]|\d\d+)G|[M8])")
_PROGRESS = re.compile(rb"\d ?%|(?<![\w./])\d+/\d+(?![\w./])")
_BACKSPACES = re.compile(rb"([\x08]+)")
_STYLE = re.compile(rb"(\x1b\[[0-9;:]*[mK])")
_INCOMPLETE_STYLE = re.compile(rb"\x1b(?:\[[0-9;:]{0,64})?\Z")
_OMISSION_NOTE = re.compile(
    r"\n\[(?:…|\.{3}) (?:(\d[\d,]{0,20}) lines, )?(\d[\d,]{0,20}) characters left out"
    r"(; [^\n]{1,300})? (?:…|\.{3})\]\n"
)
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_ALTERNATE_SCREEN = re.compile(rb"\x1b\[\?1049([hl])")
_NON_PRINTABLE_ASCII = re.compile(r"[^\t\n -~]")
# Letters and marks that draw nothing.
_INVISIBLE_CHARACTERS = "\u034f\u115f\u1160\u3164\uffa0"


def clean_output(raw: bytes) -> str:
    return _clean_lines(raw).decode(errors="replace")


def is_full_screen(raw: bytes, before: bool) -> bool:
    """Whether the alternate screen is active after `raw`, given its state `before`."""
    switches = _ALTERNATE_SCREEN.findall(raw)
    return switches[-1] == b"h" if switches else before


def _clean_lines(raw: bytes) -> bytes:
    raw = raw.replace(b"\r\n", b"\n")
    if b"\x1b" in raw:
        # Erasing a line is equivalent to overwriting it with a space, followed by a backspace.
        raw = _LINE_ERASED.sub(b"\r \x08", _TO_FIRST_COLUMN.sub(b"\r \x08", raw))
        # Text drawn at another position must not join the text before it into a new value.
        raw = _ESCAPE.sub(b"", CURSOR_MOVEMENT.sub(b" ", raw))
    for control in (b"\x07", b"\x0e", b"\x0f"):
        raw = raw.replace(control, b"")
    if b"\r" in raw or b"\x08" in raw:
        raw = b"\n".join(map(_apply_overwrites, raw.split(b"\n")))
    return raw


def _apply_overwrites(line: bytes) -> bytes:
    """The final text of `line` after its redraws and backspaces."""
    line = line.rstrip(b"\r")
    if _is_redrawn(line):
        line = line.rpartition(b"\r")[2]
    if b"\x08" not in line:
        return line
    characters: list[str] = []
    cursor = 0
    for run in _BACKSPACES.split(line):
        if run.startswith(b"\x08"):
            cursor = max(cursor - len(run), 0)
        else:
            text = run.decode(errors="surrogateescape")
            characters[cursor : cursor + len(text)] = text
            cursor += len(text)
    text = "".join(characters[:cursor]) + "".join(characters[cursor:]).rstrip(" ")
    return text.encode(errors="surrogateescape")


def _is_redrawn(line: bytes | bytearray) -> bool:
    """A carriage return may also be data, as in a value from a CRLF file. If in doubt, it is."""
    if b"\r" not in line:
        return False
    if line.startswith(b"\r") or b"\r \x08" in line:
        return True
    return all(map(_PROGRESS.search, line.split(b"\r", 2)[:2]))


class OutputCleaner:
    """Cleans a stream line by line, so the result is independent of chunk boundaries."""

    def __init__(self) -> None:
        self.partial_line = bytearray()

    def feed(self, raw: bytes) -> bytes:
        lines, newline, rest = raw.rpartition(b"\n")
        if newline:
            lines = b"".join((self.partial_line, lines, newline))
            self.partial_line = bytearray(rest)
            return _clean_lines(lines)
        self.partial_line += rest
        if len(self.partial_line) > MAX_LINE_BYTES and _is_redrawn(self.partial_line):
            del self.partial_line[: max(self.partial_line.rfind(b"\r", 0, -2), 0)]
        return self.flush() if len(self.partial_line) > MAX_LINE_BYTES else b""

    def flush(self) -> bytes:
        line, self.partial_line = bytes(self.partial_line), bytearray()
        return _clean_lines(line)


class TerminalRedactionStream:
    """Like RedactionStream, and also matches a value that colour escapes split (`grep --color`)."""

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._pending = b""

    def feed(self, chunk: bytes) -> bytes:
        data, self._pending = self._pending + chunk, b""
        return self._redact_data(data, final=False) if self.redactor else data

    def flush(self) -> bytes:
        data, self._pending = self._pending, b""
        return self._redact_data(data, final=True)

    def _redact_data(self, data: bytes, final: bool) -> bytes:
        parts = _STYLE.split(data if final else _INCOMPLETE_STYLE.sub(b"", data))
        text = b"".join(parts[::2])
        text_ends = list(itertools.accumulate(map(len, parts[::2])))
        style_sizes = [0, *itertools.accumulate(map(len, parts[1::2]))]

        def get_offset(index: int) -> int:
            """The offset in `data` of `text[index]`."""
            part_index = min(bisect.bisect_right(text_ends, index), len(text_ends) - 1)
            return index + style_sizes[part_index]

        safe_length = len(text) if final else self.redactor.find_incomplete_match(text)
        output, offset = [], 0
        for start, end, placeholder in self.redactor.find_matches(text[:safe_length]):
            start, end = get_offset(start), get_offset(end - 1) + 1
            output += [data[offset:start], placeholder, *_STYLE.findall(data[start:end])]
            offset = end
        end = get_offset(safe_length)
        self._pending = data[end:]
        return b"".join((*output, data[offset:end]))


class OutputBuffer:
    """Holds up to `limit` bytes in full. Above that, it keeps the head and the tail."""

    def __init__(self, limit: int = MAX_OUTPUT_BYTES) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._omitted_count = self._newline_count = 0

    def append(self, data: bytes) -> None:
        head_capacity = self._half - len(self._head)
        self._head += data[:head_capacity]
        self._tail += data[head_capacity:]
        excess = max(len(self._tail) - self._half, 0)
        self._omitted_count += len(self._tail[:excess].translate(None, _CONTINUATION_BYTES))
        self._newline_count += self._tail.count(b"\n", 0, excess)
        del self._tail[:excess]

    def take_text(self) -> str:
        if self._omitted_count:
            # One character outside ASCII would double the size of the string.
            size = _format_size(self._newline_count, self._omitted_count)
            self._head += f"\n[... {size} left out ...]\n".encode()
        data, self._head = self._head, bytearray()
        data += self._tail
        self._tail.clear()
        return data.decode(errors="replace")


def truncate_middle(text: str, limit: int, path: str | None = None) -> str:
    """At most `limit` characters of `text`, and a note that names `path` for the rest.

    If `text` was already truncated, here or by OutputBuffer, the counts refer to the original.
    """
    location = f"; the whole output is in {path}" if path else ""
    if _is_binary(text):
        _, character_count = _count_original(text, 0, len(text))
        return f"[binary data, {character_count:,} characters, not shown{location}]"
    if len(text) <= limit:
        return text
    head, tail = text[: limit // 2], text[len(text) - limit // 2 :]
    # Truncate at line ends, unless that would discard over half of the head or the tail.
    if (end := head.rfind("\n")) > len(head) // 2:
        head = head[:end]
    if 0 <= (start := tail.find("\n")) < len(tail) // 2:
        tail = tail[start + 1 :]
    if note := _find_omission_note(text):
        head, tail = head[: note.start()], tail[max(note.end() - len(text) + len(tail), 0) :]
        location = location or note[3] or ""
    size = _format_size(*_count_original(text, len(head), len(text) - len(tail)))
    return f"{head}\n[… {size} left out{location} …]\n{tail}"


def _find_omission_note(text: str) -> re.Match[str] | None:
    """An earlier truncation leaves its note near the middle. A similar line elsewhere is output."""
    margin = max(len(text) // 3 - 200, 0)
    return _OMISSION_NOTE.search(text, margin, len(text) - margin)


def _count_original(text: str, start: int, end: int) -> tuple[int, int]:
    """The newlines and characters that `text[start:end]`, which spans any note, stands for."""
    newline_count, character_count = text.count("\n", start, end), end - start
    if note := _find_omission_note(text):
        lines, characters = (int(number.replace(",", "")) for number in note.groups("0")[:2])
        newline_count += (lines + 1 if lines else 0) - note[0].count("\n")
        character_count += characters - len(note[0])
    return newline_count, character_count


def _format_size(newline_count: int, character_count: int) -> str:
    lines = f"{newline_count - 1:,} lines, " if newline_count > 1 else ""
    return f"{lines}{character_count:,} characters"


def _is_binary(text: str) -> bool:
    # A few such bytes indicate another text encoding, or names from `find -print0`.
    sample = text[:8000]
    bad_count = sum(char == "\ufffd" or char < " " for char in _NON_PRINTABLE_ASCII.findall(sample))
    return bad_count >= 16 and bad_count > len(sample) // 5


def printable(text: str) -> str:
    """Escapes each character that is invisible, moves the cursor or reorders text."""
    return _NON_PRINTABLE_ASCII.sub(_escape_match, text)


def _escape_match(match: re.Match[str]) -> str:
    char = match[0]
    is_hidden = unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp")
    return ascii(char)[1:-1] if is_hidden or char in _INVISIBLE_CHARACTERS else char
