"""Attaches the local terminal to the sandbox's, in raw mode, for the driver."""

import asyncio
import os
import signal
import sys
import termios
import tty
from collections.abc import AsyncIterator, Callable

from codriver.bridge.adapters.terminal.escapes import RESTORE, EscapeFilter
from codriver.bridge.concurrency import run_until_first_completes

DETACH_KEY = b"\x1d"
HINT = " Ctrl-] hands it back "
# In the top right corner, with the cursor put back where the sandbox left it.
CORNER_HINT = f"\x1b7\x1b[1;999H\x1b[{len(HINT)}D\x1b[7m{HINT}\x1b8"


async def attach_terminal(
    screen: AsyncIterator[bytes],
    send_keys: Callable[[bytes], None],
    resize_terminal: Callable[[int, int], None],
) -> None:
    """Return on Ctrl-]. The local terminal's modes are always restored."""
    loop, stdin = asyncio.get_running_loop(), sys.stdin.fileno()
    # Signals and keys wait in one queue, so that a refusal of either is raised from here.
    input_queue: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def draw_screen() -> None:
        escapes = EscapeFilter()
        _write_stdout(escapes.filter_output(await anext(screen)) + CORNER_HINT.encode())
        async for data in screen:
            _write_stdout(escapes.filter_output(data))

    async def forward_keys() -> None:
        while (keys := await input_queue.get()) != b"":
            if keys is None:
                resize_terminal(*get_terminal_size())
                continue
            keys, detach_key, _ = keys.partition(DETACH_KEY)
            if keys:
                send_keys(keys)
            if detach_key:
                return

    # The screen is about to be cleared, so scroll the chat into the scrollback.
    _write_stdout(b"\n" * os.get_terminal_size(stdin).lines)
    modes = termios.tcgetattr(stdin)
    tty.setraw(stdin, termios.TCSANOW)
    input_queue.put_nowait(None)
    loop.add_signal_handler(signal.SIGWINCH, input_queue.put_nowait, None)
    loop.add_reader(stdin, lambda: input_queue.put_nowait(os.read(stdin, 4096)))
    try:
        await run_until_first_completes(draw_screen(), forward_keys())
    finally:
        loop.remove_reader(stdin)
        loop.remove_signal_handler(signal.SIGWINCH)
        _write_stdout(RESTORE.encode() + b"\r\n")
        # Unread keys are discarded: they were meant for the sandbox, and could be a password.
        termios.tcsetattr(stdin, termios.TCSAFLUSH, modes)


def get_terminal_size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(sys.stdin.fileno())
    return rows or 24, columns or 80


def _write_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
