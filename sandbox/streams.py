"""Streams bytes through a host process, such as `tar` or a backend's command-line client."""

import asyncio
from asyncio.subprocess import PIPE
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

from codriver.sandbox.output import printable
from codriver.sandbox.protocol import SandboxError

CHUNK_BYTES = 1 << 20
STDERR_TAIL_BYTES = 4000


class ProcessStreamer(Protocol):
    def stream_process(
        self, argv: Sequence[str], *, stdin: AsyncIterable[bytes] | None = None
    ) -> AsyncIterator[bytes]:
        """Runs `argv` in the sandbox and yields its stdout. Raises SandboxError if it fails."""


class StderrTail:
    data = b""

    def append(self, chunk: bytes) -> None:
        self.data = (self.data + chunk)[-STDERR_TAIL_BYTES:]


async def stream_host_process(
    argv: list[str], stdin: AsyncIterable[bytes] | None
) -> AsyncIterator[bytes]:
    """Yields the process's stdout. Raises SandboxError if its exit code is not 0."""
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
    )
    sink, stdout, stderr, tail = process.stdin, process.stdout, process.stderr, StderrTail()
    assert sink and stdout and stderr

    async def write_stdin() -> None:
        try:
            # If the process stops reading, its exit code says why.
            with suppress(ConnectionError):
                async for chunk in stdin or coalesce_chunks(()):
                    sink.write(chunk)
                    await sink.drain()
        finally:
            sink.close()

    async def read_stderr() -> None:
        while chunk := await stderr.read(CHUNK_BYTES):
            tail.append(chunk)

    writer, reader = asyncio.create_task(write_stdin()), asyncio.create_task(read_stderr())
    try:
        while chunk := await stdout.read(CHUNK_BYTES):
            yield chunk
        exit_code = await process.wait()
        await writer
        if exit_code:
            await reader
            cause = printable(tail.data[-500:].decode(errors="replace").strip())
            raise SandboxError(f"{argv[0]} exited {exit_code}: {cause}")
    finally:
        writer.cancel()
        with suppress(ProcessLookupError):
            process.terminate()
        # `process.wait` returns only after the pipes are drained.
        while await stdout.read(CHUNK_BYTES):
            pass
        await asyncio.gather(process.wait(), writer, reader, return_exceptions=True)


async def coalesce_chunks(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Joins small chunks, because each chunk that is sent costs a round trip."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        if len(buffer) >= CHUNK_BYTES // 4:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)
