"""Uploads to and downloads from the sandbox."""

import asyncio
import posixpath
import shlex

from codriver.bridge.room.directory_archive import (
    MAX_TAR_BYTES,
    build_upload_tar,
    convert_tar_to_zip,
    redact_file,
)
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.events import FileMoved, Member
from codriver.bridge.room.limits import FILE_TOO_LARGE, MAX_FILE_BYTES
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.workspace_browser import read_process_output, resolve_workspace_path
from codriver.sandbox.output import OUTPUT_DIRECTORY
from codriver.sandbox.rpc.connection import iterate_once
from codriver.sandbox.session import AsyncSandbox

# tar exits 1 if a file changed while it was read.
ARCHIVE_SCRIPT = """
[[ -d $1 ]] || { echo "$1 is not a directory" >&2; exit 2; }
tar --hard-dereference -cf - -C "${1%/*}/" -- "./${1##*/}" || (($? == 1))
"""
EXTRACT_SCRIPT = """
mkdir -p -- "${1%/*}" && temporary=$(mktemp -d -- "${1%/*}/.codriver-XXXXXX") || exit
trap 'rm -rf -- "$temporary"' EXIT
tar -xmf - -C "$temporary" && chmod 755 "$temporary" && mv -T -- "$temporary" "$1"
"""


class FileTransfer:
    def __init__(
        self, event_log: EventLog, sandbox: AsyncSandbox, checkpoint_lock: asyncio.Lock
    ) -> None:
        self._event_log, self._sandbox, self._checkpoint_lock = event_log, sandbox, checkpoint_lock

    async def upload_file(self, member: Member, name: str, data: bytes) -> str:
        path = await resolve_workspace_path(self._sandbox, name)
        if len(data) > MAX_FILE_BYTES:
            raise RefusedError(FILE_TOO_LARGE)
        async with self._checkpoint_lock:
            await self._require_absent(path)
            await self._sandbox.write_file(path, data)
        self._event_log.record_event(FileMoved(member, "upload", path, len(data)))
        return path

    async def upload_directory(self, member: Member, name: str, body: bytes) -> str:
        """Create the directory `name` from `body` (see `build_upload_tar`), whole or not at all."""
        path = await resolve_workspace_path(self._sandbox, name)
        archive, size = await asyncio.to_thread(build_upload_tar, body)
        async with self._checkpoint_lock:
            await self._require_absent(path)
            argv = ["bash", "-c", EXTRACT_SCRIPT, "bash", path]
            async for _ in self._sandbox.stream_process(argv, stdin=iterate_once(archive)):
                pass
        self._event_log.record_event(FileMoved(member, "upload", f"{path}/", size))
        return path

    async def download_file(self, member: Member, name: str) -> bytes:
        path = await resolve_workspace_path(self._sandbox, name)
        return await self._read_file(member, path, MAX_FILE_BYTES)

    async def download_directory(self, member: Member, name: str) -> bytes:
        """Return the directory as a ZIP archive."""
        path = await resolve_workspace_path(self._sandbox, name)
        tar = await read_process_output(self._sandbox, ARCHIVE_SCRIPT, [path], MAX_TAR_BYTES)
        data = await asyncio.to_thread(convert_tar_to_zip, tar, self._event_log.redactor)
        self._event_log.record_event(FileMoved(member, "download", f"{path}/", len(data)))
        return data

    async def download_output(self, member: Member, path: str) -> bytes:
        """Download a step's full output. `path` is the step's `output_path`."""
        if posixpath.dirname(await self._sandbox.resolve_path(path)) != OUTPUT_DIRECTORY:
            raise RefusedError(f"Output files are in {OUTPUT_DIRECTORY} only.")
        return await self._read_file(member, path, None)

    async def _read_file(self, member: Member, path: str, max_bytes: int | None) -> bytes:
        data = await self._sandbox.read_bytes(path, limit=max_bytes and max_bytes + 1)
        if max_bytes and len(data) > max_bytes:
            raise RefusedError(FILE_TOO_LARGE)
        redacted = await asyncio.to_thread(redact_file, path, data, self._event_log.redactor)
        self._event_log.record_event(FileMoved(member, "download", path, len(redacted)))
        return redacted

    async def _require_absent(self, path: str) -> None:
        if (await self._sandbox.exec(f"test -e {shlex.quote(path)}")).exit_code == 0:
            raise RefusedError(f"{path} exists already. Rename the file, or remove that one.")
