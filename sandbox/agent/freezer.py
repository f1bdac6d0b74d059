"""Stops and resumes the container's processes without their parents noticing.

Parents stop before their children and resume after them, so no `waitpid` sees a stopped child.
"""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Collection

from codriver.sandbox.agent import processes
from codriver.sandbox.agent.processes import Process
from codriver.sandbox.rpc.server import IncomingRequest

STOP_TIMEOUT_SECONDS = 10
# A process in vfork, or a zombie with live threads, never reaches state T.
UNINTERRUPTIBLE_TIMEOUT_SECONDS = 0.2
RESUME_TIMEOUT_SECONDS = 1
POLL_SECONDS = 0.001


class Freezer:
    def __init__(self) -> None:
        self.resumed = asyncio.Event()
        self.resumed.set()
        self._lock = asyncio.Lock()
        self._holder_count = 0
        # In stop order. No process is in the same batch as its parent.
        self._batches: list[list[Process]] = []

    async def freeze_processes(self, request: IncomingRequest) -> None:
        """Reports `frozen`, and keeps the processes stopped until the last such request ends."""
        self._holder_count += 1
        try:
            async with self._lock:
                if self.resumed.is_set():
                    self.resumed.clear()
                    await self._stop_processes()
            request.send_event("frozen", None)
            await asyncio.Event().wait()
        finally:
            self._holder_count -= 1
            if not self._holder_count:
                await self.resume_processes()

    async def resume_processes(self) -> None:
        async with self._lock:
            parent_pids = {process.parent_pid for batch in self._batches for process in batch}
            while self._batches:
                await _resume_batch(self._batches.pop(), parent_pids)
            self.resumed.set()

    def keep_stopped(self, group: int) -> None:
        """Excludes process group `group` from the next resume."""
        self._batches = [[p for p in batch if p.group != group] for batch in self._batches]

    async def _stop_processes(self) -> None:
        start, older_sessions = time.monotonic(), set(processes.exit_futures)
        signal_times: dict[int, float] = {}
        while True:
            now = time.monotonic()
            exempt_sessions = processes.exit_futures.keys() - older_sessions
            running = {
                pid: process
                for pid, process in processes.read_process_table().items()
                if pid != 1
                and process.session not in exempt_sessions
                and not _is_stopped(process, now - signal_times.get(pid, now))
            }
            if not running:
                return
            if now - start > STOP_TIMEOUT_SECONDS:
                raise OSError(
                    f"pids {sorted(running)[:10]} still run {STOP_TIMEOUT_SECONDS} s after SIGSTOP"
                )
            roots = [process for process in running.values() if process.parent_pid not in running]
            if batch := [process for process in roots if process.pid not in signal_times]:
                self._batches.append(batch)
            for process in roots:
                processes.send_signals(process.pid, signal.SIGSTOP)
                signal_times.setdefault(process.pid, now)
            await asyncio.sleep(POLL_SECONDS)


def _is_stopped(process: Process, seconds_since_signal: float) -> bool:
    is_overdue = seconds_since_signal > UNINTERRUPTIBLE_TIMEOUT_SECONDS
    return process.state in ("TtDZ" if is_overdue else "Tt")


async def _resume_batch(batch: list[Process], parent_pids: Collection[int]) -> None:
    """Also waits for parents to handle SIGCHLD: `script` reacts to it by stopping itself."""
    deadline = time.monotonic() + RESUME_TIMEOUT_SECONDS
    table = processes.read_process_table()
    start_orders = {process.start_order for process in batch}
    batch = [process for process in table.values() if process.start_order in start_orders]
    for process in batch:
        processes.send_signals(process.pid, signal.SIGCONT)
    parents = [process for process in batch if process.pid in parent_pids]
    while parents and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
        table = processes.read_process_table()
        for parent in list(parents):
            current = table.get(parent.pid)
            if current and current.state == "T":
                processes.send_signals(parent.pid, signal.SIGCONT)
            elif not (current and current.state == "R") or current.cpu_ticks - parent.cpu_ticks > 1:
                parents.remove(parent)
