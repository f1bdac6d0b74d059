"""Intercepts fallocate(2) with seccomp: one call can fill a disk faster than any poll sees it."""

from __future__ import annotations

import asyncio
import ctypes
import errno
import fcntl
import os
import re
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

# For each architecture: its AUDIT_ARCH value, and the numbers of seccomp and fallocate.
_SYSCALLS = {"x86_64": (0xC000003E, 317, 285), "aarch64": (0xC00000B7, 277, 47)}
_BPF_LOAD, _BPF_JUMP_IF_EQUAL, _BPF_RETURN = 0x20, 0x15, 0x06
_RET_USER_NOTIF, _RET_ALLOW = 0x7FC00000, 0x7FFF0000
_SET_MODE_FILTER, _FLAG_NEW_LISTENER, _FLAG_CONTINUE = 1, 8, 1
_IOCTL_NOTIF_RECV, _IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6q"), struct.Struct("QqiI")
# PUNCH_HOLE, COLLAPSE_RANGE and INSERT_RANGE allocate nothing.
_NON_ALLOCATING_MODES = 0x02 | 0x08 | 0x20
_PR_SET_DUMPABLE = 4
# How long an allowed call may take to show in the free space.
_PENDING_SECONDS = 0.5

_libc = ctypes.CDLL(None)


def intercept_calls(mount_points: Sequence[str], allow: Callable[[int, int, int], bool]) -> None:
    """A later child's call fails with ENOSPC unless `allow(pid, size, available_bytes)`."""
    if (listener := _install_filter()) < 0:
        return
    block_counts = {os.statvfs(path).f_blocks for path in mount_points}
    # For each thread with an allowed call: its time, and the free space once it completes.
    pending: dict[int, tuple[float, int]] = {}

    def check_call(pid: int, descriptor: int, length: int) -> bool:
        size, now = length, time.monotonic()
        stats = [os.statvfs(path) for path in mount_points]
        with suppress(OSError), use_credentials_of(pid):
            path = f"/proc/{pid}/fd/{descriptor}"
            stats, size = [os.statvfs(path)], max(length - os.stat(path).st_blocks * 512, 0)
        if stats[0].f_blocks not in block_counts:
            return True
        for thread, (start_time, _) in list(pending.items()):
            if now - start_time > _PENDING_SECONDS or not os.path.exists(f"/proc/{thread}"):
                del pending[thread]
        available = min(
            [stat.f_bavail * stat.f_frsize for stat in stats]
            + [free for thread, (_, free) in pending.items() if thread != pid]
        )
        if allowed := allow(pid, size, available):
            pending[pid] = now, available - size
        return allowed

    def answer_call() -> None:
        # Either ioctl fails with ENOENT if a signal has interrupted the caller.
        with suppress(FileNotFoundError):
            buffer = bytearray(_NOTIFICATION.size)
            fcntl.ioctl(listener, _IOCTL_NOTIF_RECV, buffer)
            call_id, pid, *_, descriptor, mode, _, length, _, _ = _NOTIFICATION.unpack(buffer)
            allowed = mode & _NON_ALLOCATING_MODES or check_call(pid, descriptor, length)
            result = (0, _FLAG_CONTINUE) if allowed else (-errno.ENOSPC, 0)
            fcntl.ioctl(listener, _IOCTL_NOTIF_SEND, _RESPONSE.pack(call_id, 0, *result))

    asyncio.get_running_loop().add_reader(listener, answer_call)


@contextmanager
def use_credentials_of(pid: int) -> Iterator[None]:
    """Without CAP_SYS_PTRACE, /proc shows a process's details only to its own user and group."""
    owner = os.stat(f"/proc/{pid}")
    _libc.setfsgid(owner.st_gid)
    _libc.setfsuid(owner.st_uid)
    try:
        yield
    finally:
        _libc.setfsuid(0)
        _libc.setfsgid(0)
        # A change of credentials resets this flag to the system's default.
        _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def _install_filter() -> int:
    """Returns the listener's descriptor, or -1 where the kernel cannot resume a filtered call."""
    system = os.uname()
    version = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if system.machine not in _SYSCALLS or version < (5, 5):
        return -1
    architecture, seccomp, fallocate = _SYSCALLS[system.machine]
    instructions = [
        (_BPF_LOAD, 0, 0, 4),
        (_BPF_JUMP_IF_EQUAL, 0, 3, architecture),
        (_BPF_LOAD, 0, 0, 0),
        (_BPF_JUMP_IF_EQUAL, 0, 1, fallocate),
        (_BPF_RETURN, 0, 0, _RET_USER_NOTIF),
        (_BPF_RETURN, 0, 0, _RET_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    return int(_libc.syscall(seccomp, _SET_MODE_FILTER, _FLAG_NEW_LISTENER, program))
