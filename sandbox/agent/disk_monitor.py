"""Kills the processes that keep writing while free disk space is below the reserve.

Free space is shared with the host and other sandboxes, so it only triggers a check. The kernel's
per-process write counters show which of this container's processes, if any, are responsible.
"""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from codriver.sandbox.agent import fallocate, processes
from codriver.sandbox.agent.processes import Process
from codriver.sandbox.rpc.server import IncomingRequest

MOUNT_POINTS = ("/", "/workspace")
# What the sandbox may still write below the reserve: 1/16 of the free space, within these bounds.
MIN_ALLOWANCE_BYTES, MAX_ALLOWANCE_BYTES = 1 << 20, 64 << 20
# The poll interval is the time that a writer at this rate needs to reach the reserve.
MAX_BYTES_PER_SECOND = 10 << 30
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.01, 1
RESPAWN_SECONDS = 2


class WriteCounters:
    """Samples the bytes that each process group wrote since the previous sample."""

    def __init__(self) -> None:
        self.table: dict[int, Process] = {}
        self._totals: dict[int, int] = {}

    def sample_writes(self) -> Counter[int]:
        table = processes.read_process_table()
        totals = {pid: _read_written_bytes(pid) for pid in table if pid != 1}
        # A zombie's counter has not been added to its parent's yet.
        for pid in self._totals.keys() - totals.keys():
            if os.path.exists(f"/proc/{pid}"):
                table[pid], totals[pid] = self.table[pid], self._totals[pid]
        deltas = dict(totals)
        for pid, total in self._totals.items():
            # A reaped process's counter is part of its nearest living ancestor's.
            while pid not in totals and pid in self.table:
                pid = self.table[pid].parent_pid
            if pid in deltas:
                deltas[pid] -= total
        self.table, self._totals = table, totals
        by_group: Counter[int] = Counter()
        for pid, delta in deltas.items():
            if delta > 0:
                by_group[table[pid].group] += delta
        return by_group


class DiskMonitor:
    def __init__(self, get_busy_shells: Callable[[], dict[int, str]]) -> None:
        self._get_busy_shells = get_busy_shells
        self._allocated: Counter[int] = Counter()
        # When a child of each process was last killed.
        self._kill_times: dict[int, float] = {}

    async def monitor_free_space(self, request: IncomingRequest, reserve: int) -> None:
        """Runs until the agent exits, and sends `request` a `disk` event for each action."""
        self._request, self._reserve = request, reserve
        fallocate.intercept_calls(MOUNT_POINTS, self._allow_allocation)
        while True:
            if (headroom := _get_free_bytes()[0] - self._reserve) < 0:
                await self._monitor_writers()
            seconds = headroom / MAX_BYTES_PER_SECOND
            await asyncio.sleep(min(max(seconds, MIN_POLL_SECONDS), MAX_POLL_SECONDS))

    def _allow_allocation(self, pid: int, size: int, available: int) -> bool:
        if available - size >= self._reserve:
            return True
        if size <= MIN_ALLOWANCE_BYTES:
            # fallocate bypasses the write counters.
            with suppress(OSError):
                self._allocated[os.getpgid(pid)] += size
            return True
        self._report_action("refused", [pid], terminals=[])
        return False

    async def _monitor_writers(self) -> None:
        """Returns after killing writers, or when free space is above the reserve again."""
        counters = WriteCounters()
        counters.sample_writes()
        self._allocated.clear()
        written: Counter[int] = Counter()
        peak_free = sampled_free = _get_free_bytes()[1]
        while True:
            await asyncio.sleep(MIN_POLL_SECONDS)
            available, free = _get_free_bytes()
            if available >= self._reserve:
                return
            peak_free = max(peak_free, free)
            if abs(sampled_free - free) < MIN_ALLOWANCE_BYTES:
                continue
            sampled_free, recent = free, counters.sample_writes() + self._allocated
            self._allocated.clear()
            written += recent
            allowance = min(max(available // 16, MIN_ALLOWANCE_BYTES), MAX_ALLOWANCE_BYTES)
            if (total := sum(written.values())) < allowance:
                continue
            # A group with a negligible share, such as a server that appends to its log, is spared.
            groups = {group for group in recent if written[group] >= total / (4 * len(written))}
            # Overwriting a file counts as writing, but uses no space.
            if groups and peak_free - free >= allowance / 4:
                self._kill_groups(groups, counters.table)
                return
            written.clear()

    def _kill_groups(self, groups: set[int], table: dict[int, Process]) -> None:
        shells, now = self._get_busy_shells(), time.monotonic()
        writers = [p for p in table.values() if p.group in groups and p.pid != 1]
        self._kill_times = {
            pid: last for pid, last in self._kill_times.items() if now - last < RESPAWN_SECONDS
        }
        # A parent that restarts a killed writer is killed with it.
        parents = {p.parent_pid for p in writers} & table.keys() - {1, *shells}
        groups = groups | {table[pid].group for pid in parents & self._kill_times.keys()}
        self._kill_times.update(dict.fromkeys(parents, now))
        # The host cancels a foreground command, which keeps the shell's state.
        terminals = [
            name
            for pid, name in shells.items()
            if pid in table and groups & {pid, table[pid].foreground_group}
        ]
        # Reported first, so that the host has the reason before the command's result.
        self._report_action("killed", [p.pid for p in writers], terminals)
        for group in groups - {0, 1, *shells}:
            processes.send_signals(-group, signal.SIGKILL)

    def _report_action(self, action: str, pids: list[int], terminals: list[str]) -> None:
        names = set()
        for pid in pids:
            with suppress(OSError):
                names.add(Path(f"/proc/{pid}/comm").read_text(errors="replace").strip())
        event = {"action": action, "names": sorted(names)[:5], "terminals": terminals}
        self._request.send_event("disk", {**event, "free_bytes": _get_free_bytes()[0]})


def _get_free_bytes() -> tuple[int, int]:
    """The minimum over MOUNT_POINTS: without, and with, the blocks that only root may use."""
    stats = [os.statvfs(path) for path in MOUNT_POINTS]
    return min((stat.f_bavail * stat.f_frsize, stat.f_bfree * stat.f_frsize) for stat in stats)


def _read_written_bytes(pid: int) -> int:
    """Includes the children that `pid` has reaped."""
    with suppress(OSError), fallocate.use_credentials_of(pid), open(f"/proc/{pid}/io") as file:
        return int(dict(line.split(": ") for line in file)["write_bytes"])
    return 0
