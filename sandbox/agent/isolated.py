"""Runs processes that share no state with a shell."""

from __future__ import annotations

import asyncio
import fcntl
import os
from contextlib import ExitStack, suppress
from typing import Any

from codriver.sandbox.agent import processes, secrets
from codriver.sandbox.rpc.frames import CHUNK_BYTES
from codriver.sandbox.rpc.server import IncomingRequest

_F_SETPIPE_SZ = 1031
# Linux limits one argument to 128 KiB.
_MAX_ARGUMENT_BYTES = 100_000
# Opened once, since a command may delete it.
_DEVNULL = os.open(os.devnull, os.O_RDONLY)


async def run_command(request: IncomingRequest) -> dict[str, Any]:
    """Runs `request.data` in bash, with an empty stdin and stderr merged into stdout."""
    with ExitStack() as stack:
        script, stdin = request.data, _DEVNULL
        if len(script) >= _MAX_ARGUMENT_BYTES:
            script, stdin = b'eval "$(cat)" </dev/null', _create_memory_file(stack, script)
        return {"exit_code": await _run_process(request, ["bash", "-c", "--", script], stdin, None)}


async def stream_process(request: IncomingRequest, argv: list[str]) -> dict[str, Any]:
    """Streams the request's input to stdin, and stdout to the host, with flow control."""
    with ExitStack() as stack:
        stderr = _create_memory_file(stack, b"")
        stdin, write_end = os.pipe()
        stack.callback(os.close, stdin)
        stack.callback(os.close, write_end)
        _configure_pipe(write_end)
        input_task = asyncio.create_task(_forward_input(request, write_end))
        try:
            exit_code = await _run_process(request, argv, stdin, stderr)
        finally:
            input_task.cancel()
            await asyncio.wait([input_task])
        tail = os.pread(stderr, CHUNK_BYTES, max(os.fstat(stderr).st_size - CHUNK_BYTES, 0))
        tail = secrets.redactor.redact_bytes(tail)[-2000:]
        return {"exit_code": exit_code, "stderr": tail.decode(errors="replace")}


async def _run_process(
    request: IncomingRequest, argv: list[Any], stdin: int, stderr: int | None
) -> int | None:
    """Returns the exit code, or None if the request was cancelled."""
    span = processes.CommandSpan()
    read_end, stdout = os.pipe()
    _configure_pipe(read_end)
    try:
        try:
            sources = (stdin, stdout, stdout if stderr is None else stderr)
            actions = [(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(sources)]
            span.root_pid, exited = processes.spawn_session(argv, actions, secrets.values)
        finally:
            os.close(stdout)
        await _forward_output(request, read_end, exited, flow_control=stderr is not None)
        return await asyncio.shield(exited)
    except asyncio.CancelledError:
        await processes.kill_started([span])
        return None
    finally:
        asyncio.get_running_loop().add_reader(read_end, _discard_output, read_end)


async def _forward_output(
    request: IncomingRequest, read_end: int, exited: asyncio.Future[int], flow_control: bool
) -> None:
    """Returns when the process exits, even if its background job keeps the pipe open."""
    has_exited = False
    while not has_exited:
        await _wait_for_descriptor(read_end, exited)
        has_exited = exited.done()
        with suppress(BlockingIOError):
            if not (chunk := os.read(read_end, CHUNK_BYTES)):
                return
            if flow_control:
                await request.send_window.acquire()
            request.send_data(chunk)


async def _forward_input(request: IncomingRequest, write_end: int) -> None:
    while chunk := await request.input_queue.get():
        remaining = memoryview(chunk)
        while remaining:
            await _wait_for_descriptor(write_end)
            with suppress(BlockingIOError):
                remaining = remaining[os.write(write_end, remaining) :]
    # Closes the pipe, and keeps the descriptor valid for the caller to close.
    os.dup2(_DEVNULL, write_end, inheritable=False)


async def _wait_for_descriptor(fd: int, exited: asyncio.Future[int] | None = None) -> None:
    """Until `fd` is writable or, with `exited`, until `fd` is readable or `exited` is done."""
    loop = asyncio.get_running_loop()
    ready = loop.create_future()
    add, remove = (
        (loop.add_reader, loop.remove_reader) if exited else (loop.add_writer, loop.remove_writer)
    )
    add(fd, lambda: None if ready.done() else ready.set_result(None))
    try:
        await asyncio.wait([ready, exited or ready], return_when=asyncio.FIRST_COMPLETED)
    finally:
        remove(fd)


def _discard_output(read_end: int) -> None:
    """Keeps the pipe open until EOF, so that a background job does not get SIGPIPE."""
    with suppress(BlockingIOError):
        if not os.read(read_end, CHUNK_BYTES):
            asyncio.get_running_loop().remove_reader(read_end)
            os.close(read_end)


def _configure_pipe(pipe_end: int) -> None:
    os.set_blocking(pipe_end, False)
    with suppress(PermissionError):
        fcntl.fcntl(pipe_end, _F_SETPIPE_SZ, CHUNK_BYTES)


def _create_memory_file(stack: ExitStack, content: bytes) -> int:
    fd = os.memfd_create("codriver")
    stack.callback(os.close, fd)
    os.pwrite(fd, content, 0)
    return fd
