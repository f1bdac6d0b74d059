"""Stores the complete output of long commands, since a model may be shown only part of it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

from codriver.sandbox.agent import secrets
from codriver.sandbox.output import OUTPUT_DIRECTORY, OutputCleaner

SPOOL_DIRECTORY = Path(OUTPUT_DIRECTORY)
MIN_SPOOL_BYTES = 1000
MAX_SPOOL_FILES = 50
MAX_SPOOL_BYTES = 256 << 20


class OutputSpool:
    """Writes one command's cleaned, redacted output to a file once it reaches MIN_SPOOL_BYTES."""

    def __init__(self, command_id: int) -> None:
        # `command_id` restarts from 0 in each host process.
        self._path = SPOOL_DIRECTORY / f"output-{command_id}-{os.urandom(4).hex()}.txt"
        self._redaction = secrets.redactor.create_stream()
        self._cleaner = OutputCleaner()
        self._head = b""
        self._file: BinaryIO | None = None
        self._is_complete = True

    def append_output(self, raw: bytes) -> None:
        if self._is_complete:
            self._write_text(self._redact_chunk(self._cleaner.feed(raw)))

    def close(self) -> str | None:
        """Returns the file's path if it holds the complete output."""
        if self._is_complete:
            self._write_text(self._redact_chunk(self._cleaner.flush()) + self._redaction.flush())
        if not self._file:
            return None
        self._file.close()
        if not self._is_complete:
            self._path.unlink(missing_ok=True)
        # The command itself may have deleted the file.
        return str(self._path) if self._path.is_file() else None

    def _redact_chunk(self, chunk: bytes) -> bytes:
        self._redaction.redactor = secrets.redactor
        return self._redaction.feed(chunk)

    def _write_text(self, text: bytes) -> None:
        try:
            if not self._file:
                text = self._head = self._head + text
                if len(text) < MIN_SPOOL_BYTES:
                    return
                _evict_old_files()
                self._file = self._path.open("ab", buffering=0)
            is_written = self._file.write(text) == len(text)
            self._is_complete = is_written and self._file.tell() <= MAX_SPOOL_BYTES
        except OSError:
            self._is_complete = False


def _evict_old_files() -> None:
    SPOOL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    paths = sorted(SPOOL_DIRECTORY.iterdir(), key=lambda path: -path.lstat().st_mtime)
    total_bytes = 0
    for file_count, path in enumerate(paths, 1):
        total_bytes += path.lstat().st_size
        if file_count >= MAX_SPOOL_FILES or total_bytes > MAX_SPOOL_BYTES:
            path.unlink()


def redact_output_files() -> None:
    """Rewrites the files in place, because a running command may be appending to one."""
    for path in SPOOL_DIRECTORY.glob("output-*.txt") if secrets.redactor else ():
        if path.is_file() and not path.is_symlink():
            content = path.read_bytes()
            if (redacted := secrets.redactor.redact_bytes(content)) != content:
                path.write_bytes(redacted)
