"""Terminal output on disk, in rotated files that are named by their start offset."""

import codecs
import fcntl
import hashlib
import json
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, Literal

from codriver.bridge.room.event_store import get_room_directory
from codriver.filesystem import write_atomically
from codriver.sandbox.output import TerminalRedactionStream
from codriver.sandbox.protocol import MAIN_TERMINAL
from codriver.sandbox.redaction import Redactor

MAX_FILE_BYTES = 8 * 1024 * 1024
MAX_FILE_COUNT = 16
MAX_NAMED_FILE_COUNT = 4
# The time, the kind ("o" for output, "r" for a new size as COLSxROWS), the length.
HEADER = struct.Struct("<dcI")


class TerminalRecording:
    """Several processes may record in one room. Each writes its own files."""

    def __init__(self, home: Path, name: str, terminal: str = MAIN_TERMINAL) -> None:
        self._directory = _get_directory(home, name, terminal)
        self._max_file_count = MAX_FILE_COUNT if terminal == MAIN_TERMINAL else MAX_NAMED_FILE_COUNT
        self._file: int | None = None
        self._file_offset = 0
        self._size = b""
        self.offset = self._find_end_offset()

    def write_size(self, rows: int, columns: int) -> None:
        self._size = f"{columns}x{rows}".encode()
        self.write_frame("r", self._size)

    def write_frame(self, kind: Literal["o", "r"], data: bytes) -> None:
        frame = _encode_frame(kind, data)
        # On a full disk, the event log reports the error; the shell must not fail first.
        with suppress(OSError):
            if self._file is not None:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                if not os.fstat(self._file).st_nlink:
                    # A redaction has replaced the file, or another process has dropped it.
                    self.close()
            if self._file is None:
                self._file = self._open_next_file()
                if kind == "o" and self._size:
                    # Each file repeats the size, as those before it may be dropped.
                    frame = _encode_frame("r", self._size) + frame
            try:
                written = os.write(self._file, frame)
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
            self.offset += written
            if written < len(frame) or self.offset - self._file_offset >= MAX_FILE_BYTES:
                self.close()

    def read_tail(self, byte_count: int) -> bytes:
        """The last `byte_count` bytes of output, or fewer, from the start of a line."""
        tail = b""
        for path in reversed(_list_files(self._directory)):
            with suppress(FileNotFoundError), path.open("rb") as file:
                tail = b"".join(data for _, kind, data in _read_frames(file) if kind == "o") + tail
            if len(tail) > byte_count:
                return tail[-byte_count:].split(b"\n", 1)[-1]
        return tail

    def redact_files(self, redactor: Redactor) -> bool:
        """Rewrites the files, also where a text spans frames or files. True if any matched."""
        stream, paths = TerminalRedactionStream(redactor), _list_files(self._directory)
        # A file also changes when the stream moves a possible prefix to the next file.
        original_hash, redacted_hash = hashlib.sha256(), hashlib.sha256()
        for path in paths:
            with suppress(FileNotFoundError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                original, redacted = _redact_file(path, file, stream, is_last=path == paths[-1])
                original_hash.update(original)
                redacted_hash.update(redacted)
        return original_hash.digest() != redacted_hash.digest()

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _open_next_file(self) -> int:
        """Never appends to an old file, which a crash may have left with a partial frame."""
        self._directory.mkdir(mode=0o700, exist_ok=True)
        total_bytes = 0
        for path in reversed(_list_files(self._directory)):
            total_bytes += path.stat().st_size
            if total_bytes > (self._max_file_count - 1) * MAX_FILE_BYTES:
                path.unlink()
        self.offset = max(self.offset, self._find_end_offset())
        while True:
            self._file_offset = self.offset
            path = self._directory / f"{self.offset:020}.tty"
            with suppress(FileExistsError):
                return os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
            self.offset += 1

    def _find_end_offset(self) -> int:
        paths = _list_files(self._directory)
        return int(paths[-1].stem) + paths[-1].stat().st_size if paths else 0


def _redact_file(
    path: Path, file: BinaryIO, stream: TerminalRedactionStream, is_last: bool
) -> tuple[bytes, bytes]:
    """Returns the file's terminal output before and after."""
    # A truncated last frame is included, as it may hold the text too.
    frames = list(_read_frames(file, include_truncated=True))
    original = b"".join(data for _, kind, data in frames if kind == "o")
    probe = copy(stream)
    redacted = probe.feed(original) + (probe.flush() if is_last else b"")
    if redacted == original:
        return original, redacted
    frames = [(at, kind, stream.feed(data) if kind == "o" else data) for at, kind, data in frames]
    if is_last:
        frames.append((frames[-1][0] if frames else time.time(), "o", stream.flush()))
    content = b"".join(_encode_frame(kind, data, at) for at, kind, data in frames if data)
    write_atomically(path, content, sync=True)
    return original, redacted


def list_recorded_terminals(home: Path, name: str) -> list[str]:
    paths = sorted(get_room_directory(home, name).glob("terminal-*"))
    return [MAIN_TERMINAL, *(path.name.removeprefix("terminal-") for path in paths)]


def _get_directory(home: Path, name: str, terminal: str) -> Path:
    suffix = "" if terminal == MAIN_TERMINAL else f"-{terminal}"
    return get_room_directory(home, name) / f"terminal{suffix}"


def export_asciicast(home: Path, name: str, terminal: str = MAIN_TERMINAL) -> Iterator[str]:
    """Version 2 of the format: a header, then one event a line."""
    frames = read_recording(home, name, terminal)
    # The first prompt can come before the first size.
    first_frames = list(islice(frames, 16))
    size = next((data for _, kind, data in first_frames if kind == "r"), b"80x24")
    width, height = map(int, size.split(b"x"))
    start_time = first_frames[0][0] if first_frames else 0
    header = {"version": 2, "width": width, "height": height, "timestamp": int(start_time)}
    yield json.dumps(header | {"idle_time_limit": 2}) + "\n"
    # A character may be split between two frames, and the clock may be set back.
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    elapsed = 0.0
    for at, kind, data in chain(first_frames, frames):
        elapsed = max(elapsed, round(at - start_time, 6))
        if text := decode(data) if kind == "o" else data.decode():
            yield json.dumps([elapsed, kind, text]) + "\n"


def _encode_frame(kind: str, data: bytes, at: float | None = None) -> bytes:
    return HEADER.pack(at or time.time(), kind.encode(), len(data)) + data


def read_recording(
    home: Path, name: str, terminal: str = MAIN_TERMINAL
) -> Iterator[tuple[float, str, bytes]]:
    for path in _list_files(_get_directory(home, name, terminal)):
        # A running room may have dropped the oldest file since.
        with suppress(FileNotFoundError), path.open("rb") as file:
            yield from _read_frames(file)


def _read_frames(
    file: BinaryIO, include_truncated: bool = False
) -> Iterator[tuple[float, str, bytes]]:
    while len(header := file.read(HEADER.size)) == HEADER.size:
        at, kind, length = HEADER.unpack(header)
        # A crash or a full disk can truncate the last frame.
        if len(data := file.read(length)) == length:
            yield at, kind.decode(), data
        elif include_truncated and kind == b"o":
            yield at, "o", data


def _list_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.tty"))
