"""Detaches a terminal from processes that job control does not reach.

A tmux or screen client passes the terminal to a server in another session, which keeps reading and
writing it while the client is stopped.
"""

from __future__ import annotations

import asyncio
import os
import signal
import time
from contextlib import suppress

from codriver.sandbox.agent import processes, secrets
from codriver.sandbox.agent.input_detection import get_descriptors, is_blocked_on
from codriver.sandbox.agent.processes import Process

DETACH_TIMEOUT_SECONDS = 2


class TerminalDetacher:
    """Create it when a person acquires the shell: it ignores earlier holders of `terminal`."""

    def __init__(self, terminal: str) -> None:
        self._terminal = terminal
        self._start = processes.get_start_order()
        self._earlier_holders = self._find_holders(shell_pid=0)

    async def detach_servers(self, group: int, shell_pid: int) -> None:
        """Sends SIGHUP to foreground `group` if it is a server's client. The server survives."""
        if group in (0, shell_pid):
            return
        members = processes.list_foreground(group, shell_pid)
        holders = self._find_holders(shell_pid) - self._earlier_holders
        holders -= {process.pid for process in members}
        clients = members if holders else self._find_inaccessible_clients(members)
        # The youngest process: a relay such as `su` is not the client.
        for client in clients[-1:]:
            processes.send_signals(client.pid, signal.SIGHUP, signal.SIGCONT)
            deadline = time.monotonic() + DETACH_TIMEOUT_SECONDS
            while time.monotonic() < deadline and (
                client.pid in processes.read_process_table()
                or holders & self._find_holders(shell_pid)
            ):
                await asyncio.sleep(0.01)

    def stop_readers(self, shell_pid: int) -> None:
        """Stops the new processes that read the terminal from another session (`setsid cat`)."""
        for process in processes.read_process_table().values():
            if process.session != shell_pid and process.start_order > self._start:
                with suppress(OSError):
                    if is_blocked_on(self._terminal, process.pid):
                        processes.send_signals(process.pid, signal.SIGSTOP)

    def _find_holders(self, shell_pid: int) -> set[int]:
        """Pids outside the shell's session with a terminal descriptor that was not inherited."""
        return {
            pid
            for pid, process in processes.read_process_table().items()
            if pid != 1 and process.session != shell_pid
            for descriptor, name in get_descriptors(pid).items()
            if name == self._terminal and 2 < descriptor < secrets.SHELL_DESCRIPTOR
        }

    def _find_inaccessible_clients(self, members: list[Process]) -> list[Process]:
        """Another user's descriptors are unreadable, so look for a daemon of the same program."""
        daemons = {
            _get_program(process)
            for process in processes.read_process_table().values()
            if process.parent_pid == 1
            and not process.terminal_path
            and not get_descriptors(process.pid)
        }
        return [p for p in members if not get_descriptors(p.pid) and _get_program(p) in daemons]


def _get_program(process: Process) -> bytes:
    with suppress(OSError), open(f"/proc/{process.pid}/cmdline", "rb") as file:
        return os.path.basename(file.read().partition(b"\0")[0]).lower()
    return b""
