"""Reads and writes regular files. A relative `path` starts from `cwd`."""

from __future__ import annotations

import asyncio
import os
import stat
from contextlib import suppress

from codriver.sandbox.output import OUTPUT_DIRECTORY
from codriver.sandbox.rpc import frames
from codriver.sandbox.rpc.server import IncomingRequest, replace_surrogates

_FILE_TYPE_NAMES = {stat.S_IFDIR: "directory", stat.S_IFIFO: "FIFO", stat.S_IFSOCK: "socket"}


async def resolve_path(cwd: str, path: str) -> str:
    return replace_surrogates(_get_real_path(cwd, path))


async def read_file(
    request: IncomingRequest, cwd: str, path: str, offset: int, limit: int | None, max_bytes: int
) -> None:
    path = _get_real_path(cwd, path)
    if os.path.dirname(path) == OUTPUT_DIRECTORY and not os.path.lexists(path):
        raise OSError("this output file is gone; only the newest outputs are kept")
    size = _stat_regular_file(path).st_size - offset
    if (size if limit is None else min(size, limit)) > max_bytes:
        raise OSError(f"it is larger than {max_bytes >> 20} MB; read it in parts")
    # Files in /proc report a size of 0, and some would block without O_NONBLOCK.
    remaining = max_bytes if limit is None else min(limit, max_bytes)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        if offset:
            file.seek(offset)
        while remaining and (chunk := file.read(min(remaining, frames.CHUNK_BYTES))):
            request.send_data(chunk)
            remaining -= len(chunk)
            await asyncio.sleep(0)


async def write_file(request: IncomingRequest, cwd: str, path: str) -> None:
    """Replaces the file atomically, and keeps its owner and mode."""
    path = _get_real_path(cwd, path)
    previous = _stat_regular_file(path) if os.path.lexists(path) else None
    directory = os.path.dirname(path)
    if not os.path.lexists(directory):
        os.makedirs(directory)
    temporary_path = os.path.join(directory, f".codriver-{os.urandom(6).hex()}")
    try:
        with open(temporary_path, "xb") as file:
            if previous:
                os.fchown(file.fileno(), previous.st_uid, previous.st_gid)
                os.fchmod(file.fileno(), previous.st_mode & 0o777)
            while chunk := await request.input_queue.get():
                file.write(chunk)
        if previous:
            # A write clears the set-id bits, so they are set last.
            os.chmod(temporary_path, stat.S_IMODE(previous.st_mode))
        os.replace(temporary_path, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary_path)


def _get_real_path(cwd: str, path: str) -> str:
    return os.path.realpath(os.path.join(cwd, os.path.expanduser(path)))


def _stat_regular_file(path: str) -> os.stat_result:
    metadata = os.stat(path)
    if not stat.S_ISREG(metadata.st_mode):
        file_type = _FILE_TYPE_NAMES.get(stat.S_IFMT(metadata.st_mode), "device")
        raise OSError(f"it is a {file_type}, not a file")
    return metadata
