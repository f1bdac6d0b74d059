"""The host side of reading, writing and inspecting a sandbox's files."""

import asyncio
import base64
import errno
import os
import posixpath
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from codriver.sandbox.output import printable
from codriver.sandbox.protocol import FileError, FileStatus, SandboxError
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.rpc.connection import AgentConnection, RemoteError, iterate_once
from codriver.sandbox.streams import ProcessStreamer

MAX_READ_BYTES = 256 << 20
STAT_TIMEOUT_SECONDS = 10
HEAD_BYTES = 2000
# Prints one base64 line for each name: its path, metadata and head, or nothing if it is missing.
STAT_SCRIPT = r"""
cd -- "$1" 2>/dev/null; here=$2 below=$3; shift 3
for name; do
  path=${name/#\~/$HOME}
  [[ -e $path || $path == /* ]] || path=$here/$name
  [[ -e $path || $name == /* ]] ||
    path=$(find "${below:-$PWD}" -maxdepth 6 -name .git -prune -o -path "*/${name#./}" -print -quit)
  [[ -e $path ]] && {
    stat -L --printf '%n\0%F\0%s\0%A\0%y\0' -- "$path"
    if [[ -d $path ]]; then ls -Ap -- "$path" | head -n 200
    elif [[ -f $path && -s $path ]]; then head -c BYTES -- "$path"; fi
  } | base64 -w0
  echo
done 2>/dev/null
""".replace("BYTES", str(HEAD_BYTES))


async def resolve_path(connection: AgentConnection, path: str) -> str:
    with _translate_errors("use", path):
        return await connection.send_request("resolve", path).wait_for_result(str)


async def write_file(connection: AgentConnection, path: str, content: bytes) -> None:
    with _translate_errors("write", path):
        if path.endswith("/"):
            raise RemoteError("it names a directory, not a file")
        request = connection.send_request("write", path)
        try:
            await request.send_input(iterate_once(content))
            await request.wait_for_result(object)
        finally:
            await request.close()


async def read_file(
    connection: AgentConnection, path: str, offset: int, limit: int | None
) -> bytes:
    chunks: list[bytes] = []
    byte_count = 0

    def append_chunk(chunk: bytes) -> None:
        nonlocal byte_count
        if (byte_count := byte_count + len(chunk)) > MAX_READ_BYTES:
            raise SandboxError(f"the sandbox sent more than {MAX_READ_BYTES} bytes for one read")
        chunks.append(chunk)

    with _translate_errors("read", path):
        if offset < 0 or (limit or 0) < 0:
            raise RemoteError(f"offset is {offset} and limit is {limit}; neither can be negative")
        arguments = (path, offset, limit, MAX_READ_BYTES)
        request = connection.send_request("read", *arguments, on_data=append_chunk)
        await request.wait_for_result(object)
    return b"".join(chunks)


async def stat_files(
    sandbox: ProcessStreamer,
    names: Iterable[str],
    start: str,
    cwd: str,
    below: str,
    redactor: Redactor,
) -> dict[str, FileStatus]:
    if not (names := list(dict.fromkeys(names))):
        return {}
    script = f"set -- {shlex.join([start, cwd, below, *names])}{STAT_SCRIPT}".encode()
    output, statuses = bytearray(), {}
    with suppress(TimeoutError):
        async with asyncio.timeout(STAT_TIMEOUT_SECONDS):
            # `exec` would redact inside the base64, and so corrupt it.
            async for chunk in sandbox.stream_process(["bash"], stdin=iterate_once(script)):
                output += chunk
    for name, line in zip(names, output.split(b"\n")[:-1], strict=False):
        data = base64.b64decode(line)
        if len(data) > HEAD_BYTES:
            data = data[: redactor.find_incomplete_match(data)]
        if len(fields := data.decode(errors="replace").split("\0", 5)) == 6:
            path, file_type, size, mode, modified, head = fields
            statuses[name] = FileStatus(
                path=posixpath.normpath(posixpath.join(start, path)),
                is_directory=file_type == "directory",
                size=int(size),
                executable="x" in mode,
                modified=modified,
                head=redactor.redact_text(head),
            )
    return statuses


@contextmanager
def _translate_errors(action: str, path: str) -> Iterator[None]:
    try:
        if not 0 < len(path) < 4096 or "\0" in path:
            raise RemoteError("a path has 1 to 4095 characters, and no NUL")
        yield
    except RemoteError as error:
        file_error = FileError(f"cannot {action} {printable(path[:300])}: {error}")
        if str(error).endswith(os.strerror(errno.ENOENT)):
            file_error.errno = errno.ENOENT
        raise file_error from None
