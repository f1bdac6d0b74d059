"""Spawns, reaps, lists and kills the container's processes. Killing needs no fork."""

from __future__ import annotations

import asyncio
import fcntl
import os
import resource
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

# The exit code of each running process from `spawn_session`, by pid (which is its session id).
exit_futures: dict[int, asyncio.Future[int]] = {}
# Linux ignores this limit. It survives fork, exec, setsid and `env -i`, and every user can read
# it, so it tags a daemon with the pid of the session that it came from.
_RLIMIT_LOCKS, _TAG_BASE = 10, 1 << 30
# Python ignores these signals, and a child would inherit that.
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)


class Process(NamedTuple):
    """Fields of /proc/PID/stat."""

    pid: int
    state: str
    parent_pid: int
    group: int
    session: int
    terminal_device: int
    foreground_group: int
    cpu_ticks: int
    thread_count: int
    # (start time in clock ticks, pid): the time alone is too coarse, and pids wrap around.
    start_order: tuple[int, int]

    @property
    def terminal_path(self) -> str | None:
        return f"/dev/pts/{os.minor(self.terminal_device)}" if self.terminal_device else None


def spawn_session(
    argv: Sequence[str], file_actions: list[tuple[Any, ...]], variables: dict[str, str]
) -> tuple[int, asyncio.Future[int]]:
    """Returns the session leader's pid, and a future of its exit code."""
    environment = {**os.environ, **variables}
    try:
        pid = os.posix_spawnp(
            argv[0],
            list(argv),
            environment,
            file_actions=file_actions,
            setsid=True,
            setsigdef=_DEFAULT_SIGNALS,
        )
    except NotImplementedError:  # conda builds Python against a glibc without POSIX_SPAWN_SETSID.
        pid = _fork_session(argv, file_actions, environment)
    # Commands yield to the host's processes, and to the agent, which must detect prompts at once.
    with suppress(OSError):
        os.setpriority(os.PRIO_PGRP, pid, 10)
    with suppress(OSError, ValueError):
        resource.prlimit(pid, _RLIMIT_LOCKS, (_TAG_BASE + pid, resource.RLIM_INFINITY))
    # The OOM killer should choose any process other than the agent.
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"1000")
    exit_futures[pid] = asyncio.get_running_loop().create_future()
    return pid, exit_futures[pid]


def _fork_session(
    argv: Sequence[str], file_actions: list[tuple[Any, ...]], environment: dict[str, str]
) -> int:
    """The equivalent of `posix_spawnp` with `setsid`, for OPEN and DUP2 `file_actions`."""
    read_end, write_end = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            # Above every descriptor that `file_actions` replaces.
            minimum = max((it[-1] for it in file_actions), default=0) + 3
            write_end = fcntl.fcntl(write_end, fcntl.F_DUPFD_CLOEXEC, minimum)
            os.setsid()
            for number in _DEFAULT_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            for action, *arguments in file_actions:
                if action == os.POSIX_SPAWN_OPEN:
                    arguments = [os.open(*arguments[1:]), arguments[0]]
                os.set_inheritable(os.dup2(*arguments), True)
            os.execvpe(argv[0], list(argv), environment)
        except OSError as error:
            os.write(write_end, bytes([error.errno or 0]))
        finally:
            os._exit(127)
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        if failure := pipe.read():
            raise OSError(failure[0], os.strerror(failure[0]), argv[0])
    return pid


def read_origin_pid(pid: int) -> int | None:
    """The pid from `spawn_session` that process `pid` descends from, if it is known."""
    with suppress(OSError, ValueError), open(f"/proc/{pid}/limits") as file:
        tag = int(file.read().partition("Max file locks")[2].split(maxsplit=1)[0])
        return tag - _TAG_BASE if tag > _TAG_BASE else None
    return None


def reap_children() -> None:
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            exit_code = os.waitstatus_to_exitcode(child[1])
            if (future := exit_futures.pop(child[0], None)) and not future.done():
                future.set_result(exit_code if exit_code >= 0 else 128 - exit_code)


def send_signals(pid: int, *signals: int) -> None:
    for signal_number in signals:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal_number)


def read_process_table() -> dict[int, Process]:
    """Every process by pid, except zombies that have no running thread."""
    table = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            state, *fields = file.read().rpartition(b")")[2].split()
            ticks, thread_count = sum(map(int, fields[10:14])), int(fields[16])
            if state != b"Z" or thread_count > 1:
                values = (*map(int, fields[:5]), ticks, thread_count, (int(fields[18]), pid))
                table[pid] = Process._make((pid, state.decode(), *values))
    return table


def list_foreground(group: int, shell_pid: int) -> list[Process]:
    """Process group `group` and its descendants, since `su` and `sudo` leave the group."""
    members: dict[int, Process] = {}
    for process in sorted(read_process_table().values(), key=lambda p: p.start_order):
        is_descendant = process.parent_pid in members and process.parent_pid != shell_pid
        if process.group == group or is_descendant:
            members[process.pid] = process
    return list(members.values())


def get_start_order() -> tuple[int, int]:
    """The current instant, comparable with `Process.start_order`."""
    ticks = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
    with open("/proc/loadavg", "rb", buffering=0) as file:
        return ticks, int(file.read().split()[-1])


class CommandSpan:
    """The interval in which one command ran under the process `root_pid`."""

    def __init__(self, root_pid: int | None = None) -> None:
        self.root_pid = root_pid
        self.start = get_start_order()
        self.end: tuple[int, int] | None = None

    def has_started(self, process: Process, table: dict[int, Process]) -> bool:
        """Whether the command started `process`, directly or indirectly."""
        while process.parent_pid not in (0, 1, self.root_pid) and process.parent_pid in table:
            process = table[process.parent_pid]
        if process.parent_pid == 0 or not self._contains_start(process):
            return False
        if self.root_pid in (process.parent_pid, process.pid):
            return True
        if read_origin_pid(process.pid) not in (None, self.root_pid):
            return False
        # An orphan belongs to an earlier command if its group or session leader does.
        leaders = ({process.group, process.session} - {self.root_pid}) & table.keys()
        is_spawned = process.pid in exit_futures
        return not is_spawned and all(self._contains_start(table[pid]) for pid in leaders)

    def _contains_start(self, process: Process) -> bool:
        return self.start < process.start_order <= (self.end or process.start_order)


async def kill_started(spans: Sequence[CommandSpan]) -> None:
    await kill_matching(lambda p, table: any(span.has_started(p, table) for span in spans))


async def kill_matching(predicate: Callable[[Process, dict[int, Process]], bool]) -> None:
    """Kills the processes that match `predicate`. Repeats, because they may fork meanwhile."""
    for _ in range(50):
        table = read_process_table()
        targets = [process for process in table.values() if predicate(process, table)]
        if not targets:
            return
        # Parents first, so that none continues with its next command.
        for process in sorted(targets, key=lambda p: p.start_order):
            is_leader = process.group == process.pid
            send_signals(-process.pid if is_leader else process.pid, signal.SIGKILL)
        await asyncio.sleep(0.005)
