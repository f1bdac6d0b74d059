"""Tracks the input prompts of one running command, and delivers each answer to its own prompt."""

from __future__ import annotations

import asyncio
import os
import re
import termios
import time
from contextlib import suppress
from typing import NamedTuple

from codriver.sandbox.agent import input_detection, processes
from codriver.sandbox.agent.pseudoterminal import Pseudoterminal
from codriver.sandbox.rpc.server import IncomingRequest

POLL_SECONDS = 0.04
IDLE_SECONDS = 0.25
# Nothing shows when a remote program has finished its reply, so a pause in the output ends it:
# the first one after a prompt, the second after a complete line.
REMOTE_PROMPT_SECONDS, REMOTE_LINE_SECONDS = 0.1, 0.5
_LINE_END = re.compile(rb"[\r\n]")


class Prompt(NamedTuple):
    number: int
    secret: bool
    # Whether the command has also stayed idle, which is the evidence needed to interrupt it.
    confirmed: bool


class TerminalReader(NamedTuple):
    """The terminal that receives the keys, and the foreground processes that use it."""

    terminal: str
    modes: input_detection.TerminalModes
    members: list[processes.Process]


class PromptWatcher:
    """Sends `request` a `prompt` event with each Prompt, and with None when that one has ended."""

    def __init__(self, request: IncomingRequest, pty: Pseudoterminal, shell_pid: int) -> None:
        self._request, self._pty, self._shell_pid = request, pty, shell_pid
        self._prompt: Prompt | None = None
        self._prompt_count = 0
        self._prompt_terminal = ""
        self._prompt_text_count = 0
        self._last_idle_check = time.monotonic()
        self._last_key_time = 0.0
        # The process group and its CPU ticks at the previous idle check, if it was reading.
        self._idle_sample: tuple[int, int] | None = None

    def poll_terminal(self) -> None:
        # Processes and their terminals may disappear at any point.
        with suppress(OSError, termios.error):
            self._check_secret_prompt()
            if time.monotonic() - self._last_idle_check >= IDLE_SECONDS:
                self._last_idle_check = time.monotonic()
                self._check_idle_prompt()

    def filter_keys(self, keys: bytes, prompt_number: int | None) -> bytes:
        """The part of `keys` to write. `prompt_number` is None for a person who has the shell."""
        if prompt_number is not None and self._prompt and self._prompt.secret:
            try:
                self._check_secret_prompt()
            except (OSError, termios.error):
                self._close_prompt()
        if prompt_number is not None and prompt_number != (self._prompt and self._prompt.number):
            return b""
        self._last_key_time = time.monotonic()
        if self._prompt and (line_end := _LINE_END.search(keys)):
            if self._prompt.secret and prompt_number is not None:
                keys = keys[: line_end.end()]
            self._close_prompt(answered=True)
        return keys

    async def wait_until_reading(self, keys: bytes, skips_secret: bool) -> None:
        """Returns once the command has consumed `keys`, just written, and waits for more input.

        With `skips_secret`, a password prompt does not count, since a person will answer it.
        """
        loop, pty = asyncio.get_running_loop(), self._pty
        start, initial_count = time.monotonic(), pty.output_byte_count
        # Most commands exit sooner, and so are never inspected.
        await asyncio.sleep(0 if keys else 0.01)
        while True:
            # A program prints its prompt just before it reads, so output triggers a check.
            interval = min((time.monotonic() - start) / 8, POLL_SECONDS)
            timer = loop.call_later(interval + 0.001, pty.output_arrived.set)
            await pty.output_arrived.wait()
            timer.cancel()
            pty.output_arrived.clear()
            with suppress(OSError, termios.error):
                if self._has_settled(keys, skips_secret, start, initial_count):
                    return
            # Bounds the cost of the checks under continuous output.
            await asyncio.sleep(interval if interval > 0.001 else 0)

    def _has_settled(self, keys: bytes, skips_secret: bool, start: float, count: int) -> bool:
        """`start` and `count` are the time and the output byte count when `keys` were sent."""
        pty = self._pty
        # Checked first: a process that has read its input is running by the time it is listed.
        if input_detection.has_unread_input(pty.path):
            return False
        reader = self._find_reader()
        if any(process.state != "S" for process in reader.members):
            return False
        pty.flush_output()
        is_secret = reader.modes.signals and input_detection.is_secret(
            reader.modes, pty.full_screen
        )
        if is_secret and skips_secret:
            return False
        new_byte_count = pty.output_byte_count - count
        quiet_seconds = time.monotonic() - max(pty.last_output_time, start)
        if not (keys or pty.mid_line or self._prompt or new_byte_count):
            return False
        if self._is_reading(reader):
            pty.flush_output()
            # A client such as tmux is idle while its server prepares the reply.
            has_reacted = new_byte_count or quiet_seconds > REMOTE_PROMPT_SECONDS
            return bool(has_reacted if keys else pty.mid_line or self._prompt)
        is_line_buffered = reader.modes.canonical
        echo_size = len(keys) + keys.count(b"\r")
        if pty.mid_line:
            is_complete = quiet_seconds > REMOTE_PROMPT_SECONDS
        else:
            # A remote shell that has not printed its prompt is still running a command.
            is_complete = is_line_buffered and bool(keys) and quiet_seconds > REMOTE_LINE_SECONDS
        has_reply = new_byte_count > echo_size
        return has_reply and is_complete and input_detection.is_relaying(pty.path, reader.members)

    def _check_secret_prompt(self) -> None:
        """Disabled echo is sufficient evidence, so a password prompt needs no idle check."""
        prompt, pty = self._prompt, self._pty
        modes = input_detection.get_modes(pty.path)
        # Scanners run with echo off for hours, so /proc is read only if a prompt is plausible.
        plausible = not modes.echo and (modes.canonical or pty.mid_line or prompt)
        reader = self._find_reader() if plausible else None
        if not (reader and input_detection.is_secret(reader.modes, pty.full_screen)):
            if prompt and prompt.secret:
                self._close_prompt()
            return
        if prompt and prompt.secret:
            has_new_text = pty.text_count != self._prompt_text_count and pty.mid_line
            if reader.terminal == self._prompt_terminal and not has_new_text:
                return
        elif time.monotonic() - self._last_key_time < POLL_SECONDS:
            # The previous prompt may not have read its answer yet.
            return
        self._close_prompt()
        # A raw terminal may only be relaying another one, as ssh does.
        if reader.modes.signals and self._is_reading(reader):
            self._open_prompt(reader, confirmed=False)

    def _check_idle_prompt(self) -> None:
        previous, self._idle_sample = self._idle_sample, None
        last_activity = max(self._pty.last_output_time, self._last_key_time)
        if time.monotonic() - last_activity < IDLE_SECONDS:
            return
        reader = self._find_reader()
        if any(process.state in "RD" for process in reader.members):
            return
        if not self._is_reading(reader):
            self._close_prompt()
            return
        group = os.tcgetpgrp(self._pty.master)
        ticks = sum(process.cpu_ticks for process in reader.members)
        self._idle_sample = group, ticks
        # Two consecutive idle checks, with at most one CPU tick between them.
        if previous and previous[0] == group and ticks - previous[1] <= 1:
            if not self._prompt:
                self._open_prompt(reader, confirmed=True)
            elif not self._prompt.confirmed:
                self._report_prompt(self._prompt._replace(confirmed=True))

    def _find_reader(self) -> TerminalReader:
        path = self._pty.path
        members = processes.list_foreground(os.tcgetpgrp(self._pty.master), self._shell_pid)
        modes = input_detection.get_modes(path)
        # `script` and `su --pty` make the terminal raw, and relay it to another.
        if not modes.signals:
            inner = [p for p in members if p.terminal_path not in (None, path)]
            if inner and (inner_path := inner[-1].terminal_path):
                inner = [process for process in inner if process.terminal_path == inner_path]
                return TerminalReader(inner_path, input_detection.get_modes(inner_path), inner)
        return TerminalReader(path, modes, members)

    def _is_reading(self, reader: TerminalReader) -> bool:
        return input_detection.is_waiting_for_input(
            reader.terminal, reader.members, self._pty.mid_line
        )

    def _open_prompt(self, reader: TerminalReader, confirmed: bool) -> None:
        # The prompt's own text must not count as a later prompt's.
        self._pty.flush_output()
        self._prompt_count += 1
        self._prompt_terminal, self._prompt_text_count = reader.terminal, self._pty.text_count
        secret = input_detection.is_secret(reader.modes, self._pty.full_screen)
        self._report_prompt(Prompt(self._prompt_count, secret, confirmed))

    def _close_prompt(self, answered: bool = False) -> None:
        if self._prompt:
            if self._prompt.secret and not answered:
                # A partial password would become the start of the next reader's line.
                with (
                    suppress(OSError),
                    input_detection.open_terminal(self._prompt_terminal) as descriptor,
                ):
                    termios.tcflush(descriptor, termios.TCIFLUSH)
            self._idle_sample = None
            self._report_prompt(None)

    def _report_prompt(self, prompt: Prompt | None) -> None:
        self._prompt = prompt
        self._request.send_event("prompt", prompt and prompt._asdict())
