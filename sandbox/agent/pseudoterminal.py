"""A PTY whose output goes to one request at a time."""

from __future__ import annotations

import asyncio
import fcntl
import os
import re
import struct
import termios
import time
from collections.abc import Callable
from contextlib import suppress

from codriver.sandbox.output import is_full_screen
from codriver.sandbox.rpc.frames import CHUNK_BYTES
from codriver.sandbox.rpc.server import IncomingRequest

_TEXT = re.compile(rb"[\w\x80-\xff]")
_IUTF8 = 0o40000
# More than the kernel buffers for a PTY, so reading this much drains all earlier output.
_MAX_BACKLOG_BYTES = 1 << 17
# A PTY yields a few bytes at a time, and one frame for each read would limit throughput.
_BATCH_SECONDS = 0.004
# The output rate of a command that no call waits for, so that it cannot starve other terminals.
THROTTLED_BYTES_PER_SECOND = 128 << 10
_MIN_THROTTLE_SECONDS = 0.03


class Pseudoterminal:
    def __init__(self, idle_request: IncomingRequest) -> None:
        """`idle_request` receives the output while no other request does."""
        self.master, self.slave = os.openpty()
        self.path = os.ttyname(self.slave)
        self.last_output_time = 0.0
        self.mid_line = self.full_screen = False
        # Output chunks with letters or digits, as opposed to the `*` of a password prompt.
        self.text_count = 0
        self.output_byte_count = 0
        self.output_arrived = asyncio.Event()
        self._is_throttled = False
        self._resume_timer: asyncio.TimerHandle | None = None
        self._modes = termios.tcgetattr(self.slave)
        self._modes[0] |= _IUTF8
        self._window_size = bytes(8)
        self._idle_request = self._request = idle_request
        self._on_output: Callable[[bytes], None] | None = None
        self._pending_output, self._pending_keys = bytearray(), bytearray()
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self.master, False)
        self._loop.add_reader(self.master, self._read_output, 1)

    def redirect_output(
        self, request: IncomingRequest | None, on_output: Callable[[bytes], None] | None = None
    ) -> None:
        """Flushes earlier output to the previous request, and sends later output to `request`."""
        self.flush_output()
        self.set_throttled(False)
        self._request, self._on_output = request or self._idle_request, on_output
        self.last_output_time = time.monotonic()
        self.mid_line = self.full_screen = False

    def flush_output(self) -> None:
        self._read_output(_MAX_BACKLOG_BYTES)
        self._send_output()

    def set_throttled(self, is_throttled: bool) -> None:
        self._is_throttled = is_throttled
        if not is_throttled:
            self._resume_reading()

    def close(self) -> None:
        self.flush_output()
        self.set_throttled(False)
        self._loop.remove_reader(self.master)
        self._loop.remove_writer(self.master)
        os.close(self.master)
        os.close(self.slave)

    def reset_modes(self) -> None:
        """Reverts `stty` and Ctrl-S, and discards unread input."""
        self._pending_keys.clear()
        termios.tcflush(self.slave, termios.TCIFLUSH)
        termios.tcsetattr(self.slave, termios.TCSANOW, self._modes)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, self._window_size)
        termios.tcflow(self.slave, termios.TCOOFF)
        termios.tcflow(self.slave, termios.TCOON)
        os.set_blocking(self.slave, True)

    def write_keys(self, request_id: int, keys: bytes) -> None:
        """Discards `keys` unless request `request_id` currently receives the output."""
        if request_id == self._request.request_id and len(self._pending_keys) < CHUNK_BYTES:
            self._pending_keys += keys
            self._loop.add_writer(self.master, self._write_pending_keys)
            # At once, while the terminal has the modes that the keys were checked against.
            self._write_pending_keys()

    def resize_window(self, rows: int, columns: int) -> None:
        self._window_size = struct.pack("HHHH", rows, columns, 0, 0)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, self._window_size)

    def _write_pending_keys(self) -> None:
        with suppress(BlockingIOError):
            del self._pending_keys[: os.write(self.master, self._pending_keys)]
        if not self._pending_keys:
            self._loop.remove_writer(self.master)

    def _read_output(self, min_bytes: int) -> None:
        initial_size = len(self._pending_output)
        with suppress(BlockingIOError):
            while len(self._pending_output) - initial_size < min_bytes:
                self._pending_output += os.read(self.master, 1 << 16)
        byte_count = len(self._pending_output) - initial_size
        if not byte_count:
            return
        self.output_byte_count += byte_count
        self.output_arrived.set()
        if not initial_size:
            self._loop.call_later(_BATCH_SECONDS, self._send_output)
        if self._is_throttled and not self._resume_timer:
            self._loop.remove_reader(self.master)
            seconds = max(byte_count / THROTTLED_BYTES_PER_SECOND, _MIN_THROTTLE_SECONDS)
            self._resume_timer = self._loop.call_later(seconds, self._resume_reading)

    def _resume_reading(self) -> None:
        if self._resume_timer:
            self._resume_timer.cancel()
            self._resume_timer = None
            self._loop.add_reader(self.master, self._read_output, 1)

    def _send_output(self) -> None:
        if self._pending_output:
            output, self._pending_output = bytes(self._pending_output), bytearray()
            self.last_output_time, self.mid_line = time.monotonic(), not output.endswith(b"\n")
            self.full_screen = is_full_screen(output, self.full_screen)
            self.text_count += bool(_TEXT.search(output))
            self._request.send_data(output)
            if self._on_output:
                self._on_output(output)
