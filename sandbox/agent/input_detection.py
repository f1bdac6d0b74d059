"""Detects whether idle processes wait for terminal input, or for a timer or a socket."""

from __future__ import annotations

import os
import re
import select
import struct
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from codriver.sandbox.agent.processes import Process

# The system calls that wait on descriptors, each with the index of its timeout argument.
_WAIT_SYSCALLS = {
    "x86_64": {7: ("poll", 2), 271: ("poll", 2), 23: ("select", 4), 270: ("select", 4)}
    | dict.fromkeys((232, 281, 441), ("epoll", 3)),
    "aarch64": {73: ("poll", 2), 72: ("select", 4), 22: ("epoll", 3), 441: ("epoll", 3)},
}.get(os.uname().machine, {})
_READ_SYSCALL = {"x86_64": "0", "aarch64": "63"}.get(os.uname().machine)
_MILLISECOND_POLL_SYSCALL = 7
_TCP_LISTEN = "0A"
# Every command inherits these from hooks.bash.
_SHELL_SOCKET_DESCRIPTORS = (249, 253)


class TerminalModes(NamedTuple):
    echo: bool
    canonical: bool
    signals: bool
    maps_return: bool


@contextmanager
def open_terminal(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def get_modes(terminal: str) -> TerminalModes:
    with open_terminal(terminal) as descriptor:
        input_flags, _, _, local_flags, *_ = termios.tcgetattr(descriptor)
    return TerminalModes(
        echo=bool(local_flags & termios.ECHO),
        canonical=bool(local_flags & termios.ICANON),
        signals=bool(local_flags & termios.ISIG),
        maps_return=bool(input_flags & termios.ICRNL),
    )


def is_secret(modes: TerminalModes, full_screen: bool) -> bool:
    """Echo is off, and nothing shows that the program echoes by itself.

    Full-screen programs do, and so do line editors, which keep signals but read Enter unmapped.
    """
    echoes_itself = full_screen or (modes.signals and not modes.maps_return)
    return not modes.echo and (modes.canonical or not echoes_itself)


def is_blocked_on(terminal: str, pid: int) -> bool:
    """Whether process `pid` waits for input from `terminal`, in read, select, poll or epoll."""
    syscall, *words = Path(f"/proc/{pid}/syscall").read_text().split()
    if syscall == _READ_SYSCALL:
        return get_descriptors(pid).get(int(words[0], 16)) == terminal
    return any(terminal in names for names, _ in _list_waits(pid))


def is_waiting_for_input(terminal: str, foreground: list[Process], mid_line: bool) -> bool:
    """`foreground` must be idle. `mid_line`: the last line of output has no newline."""
    open_files = {
        name
        for process in foreground
        for descriptor, name in get_descriptors(process.pid).items()
        if descriptor not in _SHELL_SOCKET_DESCRIPTORS
    }
    # The kernel takes milliseconds to list sockets.
    has_sockets = any(name.startswith("socket:") for name in open_files)
    network = _list_network_sockets() if has_sockets else {}
    try:
        with open_terminal(terminal) as probe:
            modes = termios.tcgetattr(probe)[3]
            # Even an empty read fails with EAGAIN while another read is in progress.
            os.read(probe, 0)
    except BlockingIOError:
        # Scanners and servers often keep one thread for the keyboard while others work.
        threaded = any(process.thread_count > 1 for process in foreground)
        busy = any(network[name] or threaded for name in open_files & network.keys())
        return mid_line or not busy
    for process in foreground:
        try:
            waits = _list_waits(process.pid)
        except PermissionError:
            # Another user's process is unreadable, so the terminal's mode is the only evidence.
            return mid_line and not modes & termios.ICANON
        for names, has_timeout in waits:
            on_terminal = names & {terminal, "/dev/tty"}
            # A program that relays another terminal always polls its own.
            is_ambiguous = has_timeout or any(name.endswith("/ptmx") for name in names)
            if on_terminal and not names & network.keys() and (mid_line or not is_ambiguous):
                return True
    # A tmux client passes the terminal, in raw mode, to its server.
    return mid_line and not modes & termios.ISIG and not open_files & network.keys()


def is_relaying(terminal: str, foreground: list[Process]) -> bool:
    """Whether a process would accept input, perhaps for a remote program, as ssh and nc do."""
    return any(
        names & {terminal, "/dev/tty"} for it in foreground for names, _ in _list_waits(it.pid)
    )


def has_unread_input(terminal: str) -> bool:
    # Unlike FIONREAD, `poll` also counts input that is still queued for the line discipline.
    with open_terminal(terminal) as descriptor:
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        return bool(poller.poll(0))


def _list_network_sockets() -> dict[str, bool]:
    """Each internet socket, and whether it listens."""
    sockets = {}
    for kind in ("tcp", "tcp6", "udp", "udp6", "raw", "raw6"):
        with suppress(OSError):
            for line in Path("/proc/net", kind).read_text().splitlines()[1:]:
                fields = line.split()
                sockets[f"socket:[{fields[9]}]"] = fields[3] == _TCP_LISTEN
    return sockets


def get_descriptors(pid: int) -> dict[int, str]:
    with suppress(OSError):
        directory = f"/proc/{pid}/fd"
        return {int(fd): os.readlink(f"{directory}/{fd}") for fd in os.listdir(directory)}
    return {}


def _list_waits(pid: int) -> list[tuple[set[str], bool]]:
    """For each thread in select, poll or epoll: the files it reads, and if it has a timeout."""
    names, waits = get_descriptors(pid), []
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            syscall, *words = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
            if syscall.isdigit() and int(syscall) in _WAIT_SYSCALLS:
                kind, timeout_index = _WAIT_SYSCALLS[int(syscall)]
                arguments = [int(word, 16) for word in words]
                if kind == "epoll" or int(syscall) == _MILLISECOND_POLL_SYSCALL:
                    has_timeout = not arguments[timeout_index] & 1 << 31
                else:
                    has_timeout = arguments[timeout_index] != 0
                descriptors = _get_read_set(pid, kind, arguments)
                waits.append(({names.get(fd, "") for fd in descriptors}, has_timeout))
    return waits


def _get_read_set(pid: int, kind: str, arguments: list[int]) -> list[int]:
    if kind == "epoll":
        watched = Path(f"/proc/{pid}/fdinfo/{arguments[0]}").read_text()
        pairs = re.findall(r"tfd: +(\d+) events: +(\w+)", watched)
        return [int(fd) for fd, events in pairs if int(events, 16) & select.POLLIN]
    address, count = arguments[:2] if kind == "poll" else arguments[1::-1]
    count = min(count, 1024)
    if not address:
        return []
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        raw = os.pread(memory.fileno(), count * 8 if kind == "poll" else (count + 7) // 8, address)
    if kind == "poll":
        return [fd for fd, events, _ in struct.iter_unpack("ihh", raw) if events & select.POLLIN]
    return [fd for fd in range(count) if raw[fd // 8] >> fd % 8 & 1]
