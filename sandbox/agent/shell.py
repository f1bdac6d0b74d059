"""One shell that the model and people share: a PTY, its bash, a status socket and its prompts."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import signal
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from codriver.sandbox.agent import input_detection, processes, prompts, secrets, sentinel
from codriver.sandbox.agent.detaching import TerminalDetacher
from codriver.sandbox.agent.freezer import Freezer
from codriver.sandbox.agent.output_spool import OutputSpool
from codriver.sandbox.agent.pseudoterminal import Pseudoterminal
from codriver.sandbox.agent.secrets import redact_text
from codriver.sandbox.rpc.server import IncomingRequest

MAX_STEPS = 30_000
# The kernel discards the rest of a longer line in canonical mode.
MAX_CANONICAL_LINE_BYTES = 4095
# A syntax error inside one of these corrupts bash 5.2's parser, so another bash parses it first.
_PARSER_CORRUPTING_SYNTAX = re.compile(rb"[$<>=]\(|\[\[")
_TRAPS = {"RETURN": "$__codriver_return", "DEBUG": "$__codriver_step"}
_REGAIN_TIMEOUTS = (0.05, 0.1, 0.15, 0.2, 0.5, 1)


class Shell:
    """Shares no state with other instances, given its own `command_path` and `idle_request`."""

    def __init__(self, command_path: str, idle_request: IncomingRequest, freezer: Freezer) -> None:
        self.pty = Pseudoterminal(idle_request)
        # bash sources `hooks` and enters `cwd` each time that it starts.
        self.hooks, self.cwd = b"", "/"
        # Commands are sourced from this file, never typed.
        self._command_path = command_path
        self._freezer = freezer
        self._loop = asyncio.get_running_loop()
        self._status_socket, self._bash_status_socket = socket.socketpair()
        self._secret_socket, self._bash_secret_socket = socket.socketpair()
        self._status_socket.setblocking(False)
        self._secret_socket.setblocking(False)
        self._loop.add_reader(self._status_socket, self._read_reports)
        self._decoder = sentinel.ReportDecoder()
        self._exported_secrets: dict[str, str] = {}
        self._pid = self._last_status = 0
        # The pid of each bash so far.
        self._pids: set[int] = set()
        self._exit: asyncio.Future[int] = self._loop.create_future()
        self._exit.set_result(0)
        self._startup: asyncio.Future[Any] = self._exit
        self._nonce = ""
        self._sentinel: asyncio.Future[int] = self._loop.create_future()
        self._traps: dict[str, str] = {}
        self._command_id: int | None = None
        self._steps: list[sentinel.Step] = []
        self.spans: deque[tuple[int, processes.CommandSpan]] = deque(maxlen=1000)
        self._drive_request: IncomingRequest | None = None
        self._typed_command: str | None = None
        self._prompt_watcher: prompts.PromptWatcher | None = None
        self._command_started = asyncio.Event()

    async def run_command(self, request: IncomingRequest, command_id: int) -> dict[str, Any]:
        """Runs `request.data`. Cancellation kills its processes, and gives no exit code."""
        await self._ensure_running()
        self._write_command_file(request.data)
        spool, span = OutputSpool(command_id), processes.CommandSpan(self._pid)
        self.spans.append((command_id, span))
        self._command_id, self._steps = command_id, []
        self.pty.redirect_output(request, spool.append_output)
        sigint_trap = self._traps.get("INT", "-")
        self._send_lines(self._build_source_line(request.data, command_id))
        exit_code = None
        with suppress(asyncio.CancelledError):
            await self._watch_for_input(request)
            exit_code = (self._sentinel if self._sentinel.done() else self._exit).result()
        # Output and steps that the agent's own signals cause are not part of the result.
        self._command_id = None
        self.pty.redirect_output(None)
        if exit_code is None:
            await self._regain_control(lambda: processes.kill_started([span]), sigint_trap)
        span.end = processes.get_start_order()
        self.pty.reset_modes()
        failures = sentinel.find_failures(self._steps, self._command_path)
        inner = [{"command": redact_text(text), "exit_code": code} for text, code in failures]
        return {**self._build_result(exit_code), "inner": inner, "output_path": spool.close()}

    async def send_input(self, request: IncomingRequest, run_id: int, skips_secret: bool) -> None:
        """Types `request.data` into request `run_id`'s command, and waits until it reads again."""
        await self._command_started.wait()
        await self._freezer.resumed.wait()
        if not (watcher := self._prompt_watcher):
            return
        longest_line = max(map(len, request.data.split(b"\r")))
        if (
            longest_line > MAX_CANONICAL_LINE_BYTES
            and input_detection.get_modes(self.pty.path).canonical
        ):
            raise ValueError(
                f"the program accepts lines of at most {MAX_CANONICAL_LINE_BYTES} bytes"
            )
        self.pty.set_throttled(False)
        try:
            if request.data:
                self.pty.write_keys(run_id, watcher.filter_keys(request.data, None))
            await watcher.wait_until_reading(request.data, skips_secret)
        finally:
            if self._prompt_watcher is watcher:
                self.pty.flush_output()
                self.pty.set_throttled(True)

    async def close(self) -> None:
        """Kills bash and everything that it started. No request may be in progress."""
        await asyncio.wait([self._startup])
        await processes.kill_matching(
            lambda it, _: bool({it.session, processes.read_origin_pid(it.pid)} & self._pids)
        )
        self.pty.close()
        self._loop.remove_reader(self._status_socket)
        self._status_socket.close()
        self._bash_status_socket.close()
        self._secret_socket.close()
        self._bash_secret_socket.close()
        Path(self._command_path).unlink(missing_ok=True)

    async def run_interactively(self, request: IncomingRequest) -> dict[str, Any]:
        """Gives a person the prompt until `request` is cancelled."""
        self._drive_request, detacher = request, TerminalDetacher(self.pty.path)
        try:
            while True:
                await self._ensure_running()
                own_traps = [name for name in _TRAPS if "__codriver" in self._traps.get(name, "")]
                untrap = "".join(f"\\builtin trap - {name}; " for name in own_traps)
                self.pty.redirect_output(request)
                line = f"{untrap}__codriver_start_interactive {self.pty.path}\n"
                self._status_socket.send(line.encode())
                exit_code = await asyncio.shield(self._exit)
                self._read_reports()
                self._report_typed_command(exit_code)
        except asyncio.CancelledError:
            self._report_typed_command(None)
            self.pty.reset_modes()
            await self._regain_control(lambda: self._suspend_foreground(detacher))
            detacher.stop_readers(self._pid)
            return self._build_result(None)
        finally:
            self._drive_request = None
            self.pty.redirect_output(None)
            self.pty.reset_modes()

    def get_command_pid(self) -> int | None:
        """The pid of bash while it runs a command for the host."""
        return None if self._command_id is None else self._pid

    def write_keys(self, request: IncomingRequest, prompt_number: int | None) -> None:
        """Types `request.data`. With `prompt_number`, only that prompt can receive it."""
        if self._prompt_watcher:
            keys = self._prompt_watcher.filter_keys(request.data, prompt_number)
            self.pty.write_keys(request.request_id, keys)
        elif prompt_number is None:
            self.pty.write_keys(request.request_id, request.data)

    def export_secrets(self) -> None:
        """Updates the variables at a person's prompt. `run_command` does so for each command."""
        if self._drive_request and self._startup.done() and not self._exit.done():
            self._send_secret_changes()
            processes.send_signals(self._pid, signal.SIGURG)

    async def _ensure_running(self) -> None:
        """Starts bash if necessary. The start continues if the calling request is cancelled."""
        await self._freezer.resumed.wait()
        processes.reap_children()
        if self._exit.done() and self._startup.done():
            self._startup = asyncio.create_task(self._start_bash())
        await asyncio.shield(self._startup)
        self._send_secret_changes()

    async def _start_bash(self) -> None:
        # Discards what the previous bash did not read.
        for bash_socket in (self._bash_status_socket, self._bash_secret_socket):
            with suppress(BlockingIOError):
                bash_socket.recv(1 << 20, socket.MSG_DONTWAIT)
        self._exported_secrets = {}
        self.pty.reset_modes()
        actions: list[tuple[Any, ...]] = [
            # Opening the PTY makes it the new session's controlling terminal.
            (os.POSIX_SPAWN_OPEN, 1, self.pty.path, os.O_RDWR, 0),
            (os.POSIX_SPAWN_DUP2, self.pty.slave, 1),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            (os.POSIX_SPAWN_DUP2, self._bash_status_socket.fileno(), 0),
            (os.POSIX_SPAWN_DUP2, self._bash_secret_socket.fileno(), secrets.SHELL_DESCRIPTOR),
        ]
        argv = ["bash", "--norc", "--noprofile", "--noediting", "-i"]
        self._pid, self._exit = processes.spawn_session(argv, actions, {"PS1": ""})
        self._pids.add(self._pid)
        enter_cwd = os.fsencode(f"cd -- {shlex.quote(self.cwd)}; unset OLDPWD")
        self._write_command_file(self.hooks + enter_cwd)
        self._send_lines(f". {self._command_path}\n")
        await self._wait_for_sentinel()
        if self._exit.done():
            raise OSError(f"bash exits at once, with status {self._exit.result()}")

    def _send_secret_changes(self) -> None:
        if records := secrets.encode_changes(self._exported_secrets):
            self._secret_socket.sendall(records)
        self._exported_secrets = secrets.values

    def _write_command_file(self, command: bytes) -> None:
        Path(self._command_path).unlink(missing_ok=True)
        with open(self._command_path, "xb") as file:
            file.write(command)

    def _build_source_line(self, command: bytes, command_id: int) -> str:
        """The bash input that runs `command` from the command file."""
        # A trap that the user set takes precedence. `set -v` would print the agent's traps.
        line = f"__codriver_begin_command {command_id}; " + "".join(
            rf'[[ $- == *v* ]] || \builtin trap "{code}" {name}; '
            for name, code in _TRAPS.items()
            if name not in self._traps
        )
        if self._last_status:
            line += f"__codriver_set_status {self._last_status} && ((1)); "
        line += rf"\builtin . {self._command_path} <&250 >&251 2>&252"
        if _PARSER_CORRUPTING_SYNTAX.search(command):
            parse = f"/proc/self/exe -nO extglob {self._command_path}"
            line = f"if {parse}; then {line}; else {parse} 2>&252; fi"
        # The empty line makes bash discard its notices of finished jobs.
        return f"\n{line}\n"

    def _build_result(self, exit_code: int | None) -> dict[str, Any]:
        cwd = redact_text(self.cwd)
        return {"exit_code": exit_code, "shell_lost": self._exit.done(), "cwd": cwd}

    def _send_lines(self, lines: str) -> None:
        """Sends `lines` to bash, followed by a request for a sentinel."""
        self._nonce, self._traps = os.urandom(8).hex(), {}
        self._sentinel = self._loop.create_future()
        self._status_socket.send(os.fsencode(lines + sentinel.build_sentinel_request(self._nonce)))

    async def _wait_for_sentinel(self, timeout: float | None = None) -> bool:
        """Returns True when the sentinel arrives or bash exits, and False on timeout."""
        futures = (self._sentinel, self._exit)
        done, _ = await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._exit.done():
            self._read_reports()
        return bool(done)

    async def _watch_for_input(self, request: IncomingRequest) -> None:
        watcher = self._prompt_watcher = prompts.PromptWatcher(request, self.pty, self._pid)
        self._command_started.set()
        try:
            while not await self._wait_for_sentinel(prompts.POLL_SECONDS):
                if self._freezer.resumed.is_set():
                    watcher.poll_terminal()
        finally:
            self._command_started.clear()
            self._prompt_watcher = None

    async def _regain_control(
        self, stop_foreground: Callable[[], Awaitable[None]], sigint_trap: str = "-"
    ) -> None:
        """Interrupts bash until it reads the status socket again, or kills it if it never does.

        The interrupt clears the trap for SIGINT, which is then set to `sigint_trap`.
        """
        for timeout in _REGAIN_TIMEOUTS:
            if not self._exit.done():
                processes.send_signals(self._pid, signal.SIGRTMAX, signal.SIGINT, signal.SIGCONT)
            await stop_foreground()
            self._send_lines("\n\\builtin set +o emacs +o vi\n")
            # A second sentinel proves that no pending signal will reach the next command.
            if await self._wait_for_sentinel(timeout):
                # An interrupt just after a fork leaves bash with an unfinished pipeline, whose
                # dead process group the next child would try to join. A subshell finishes it.
                # The last attempt does not fork, since the pid limit may have been reached.
                subshell = "(\\builtin :); " if timeout != _REGAIN_TIMEOUTS[-1] else ""
                self._send_lines(f"{subshell}\\builtin trap -- {sigint_trap} INT\n")
                if await self._wait_for_sentinel(timeout):
                    break
        else:
            processes.send_signals(self._pid, signal.SIGKILL)
            await asyncio.shield(self._exit)
        await stop_foreground()

    async def _suspend_foreground(self, detacher: TerminalDetacher) -> None:
        await detacher.detach_servers(os.tcgetpgrp(self.pty.master), self._pid)
        # SIGTSTP lets an editor restore the terminal. Shells ignore it, and need SIGSTOP.
        for signal_number in (signal.SIGTSTP, signal.SIGSTOP):
            group = os.tcgetpgrp(self.pty.master)
            if group not in (0, self._pid):
                self._freezer.keep_stopped(group)
                processes.send_signals(-group, signal_number)
                await asyncio.sleep(0.1)

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            for kind, report in self._decoder.feed(self._status_socket.recv(1 << 18)):
                self._handle_report(kind, report)

    def _handle_report(self, kind: str, report: str) -> None:
        first_word, _, remainder = report.partition(" ")
        if kind == "step" and len(self._steps) < MAX_STEPS:
            if (step := sentinel.parse_step(report)) and step.command_id == self._command_id:
                self._steps.append(step)
        elif kind == "end" and (end := sentinel.parse_sentinel(report, self._nonce)):
            self._last_status, directory = end
            self._set_cwd(directory)
            if not self._sentinel.done():
                self._sentinel.set_result(self._last_status)
        elif kind == "trap":
            self._traps = sentinel.parse_traps(report)
        elif kind == "cwd" and first_word == str(self._pid):
            self._set_cwd(remainder)
        elif kind == "typed":
            # Pasted commands run with no prompt between them, so each reports the previous status.
            self._report_typed_command(int(first_word) if first_word.isdecimal() else None)
            self._typed_command = re.sub(r"^\s*\d+\*?\s+", "", remainder)
        elif kind == "prompt":
            self._set_cwd(remainder)
            self._report_typed_command(int(first_word) if first_word.isdecimal() else None)

    def _set_cwd(self, directory: str) -> None:
        if directory.startswith("/"):
            self.cwd = directory

    def _report_typed_command(self, exit_code: int | None) -> None:
        if self._drive_request and self._typed_command:
            command, cwd = redact_text(self._typed_command), redact_text(self.cwd)
            event = {"command": command, "exit_code": exit_code, "cwd": cwd}
            self._drive_request.send_event("typed", event)
        self._typed_command = None
