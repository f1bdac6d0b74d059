"""Lists directories and previews files of the workspace, with secrets redacted."""

import asyncio
import codecs
import posixpath
import re
from contextlib import aclosing
from typing import Literal

from msgspec import Struct

from codriver.bridge.room.permissions import RefusedError
from codriver.sandbox.protocol import WORKSPACE, SandboxError
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.session import AsyncSandbox

PROCESS_TIMEOUT_SECONDS = 60
MAX_LISTING_BYTES = 4 << 20
MAX_PREVIEW_BYTES = 256 << 10
MAX_IMAGE_BYTES = 8 << 20
IMAGE_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
LIST_SCRIPT = r"""
[[ -d $1 ]] || { printf missing; exit; }
find "$1" -mindepth 1 -maxdepth 1 -ignore_readdir_race -printf '%Y %s %T@ %f/%l\0'
(($? <= 1))
"""
LISTING_RECORD = re.compile(r"(\S) ([0-9]{1,19}) (-?[0-9]{1,12})[.0-9]* ([^/\0]+)/([^\0]*)\0")

FileType = Literal["directory", "file", "other"]
FILE_TYPES: dict[str, FileType] = {"d": "directory", "f": "file"}


class DirectoryEntry(Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    # For a symbolic link, the type of its target.
    type: FileType
    size: int
    modified: int
    link_target: str = ""


class DirectoryListing(Struct, frozen=True):
    path: str
    # Directories first, then by name.
    entries: list[DirectoryEntry]
    is_truncated: bool


class FilePreview(Struct, frozen=True):
    """A binary file has neither `text` nor `image`."""

    path: str
    text: str | None = None
    is_truncated: bool = False
    image: bytes | None = None


async def list_directory(sandbox: AsyncSandbox, name: str, redactor: Redactor) -> DirectoryListing:
    path = await resolve_workspace_path(sandbox, name)
    output = await read_process_output(sandbox, LIST_SCRIPT, [path], MAX_LISTING_BYTES)
    if output == b"missing":
        raise RefusedError(f"{path} is not a directory.")
    complete = output[: output.rfind(b"\0") + 1].decode(errors="replace")
    redact = redactor.redact_text
    entries = [
        DirectoryEntry(redact(name), FILE_TYPES.get(type_, "other"), int(size), int(at), redact(to))
        for type_, size, at, name, to in LISTING_RECORD.findall(complete)
    ]
    entries.sort(key=lambda entry: (entry.type != "directory", entry.name.casefold()))
    return DirectoryListing(redact(path), entries, len(output) > MAX_LISTING_BYTES)


async def preview_file(sandbox: AsyncSandbox, name: str, redactor: Redactor) -> FilePreview:
    path = await resolve_workspace_path(sandbox, name)
    data = await sandbox.read_bytes(path, limit=MAX_PREVIEW_BYTES + 1)
    shown_path = redactor.redact_text(path)
    if IMAGE_SIGNATURE.match(data):
        data = await sandbox.read_bytes(path, limit=MAX_IMAGE_BYTES + 1)
        is_shown = len(data) <= MAX_IMAGE_BYTES and redactor.redact_bytes(data) == data
        return FilePreview(shown_path, image=data if is_shown else None)
    is_truncated = len(data) > MAX_PREVIEW_BYTES
    return FilePreview(shown_path, decode_text_file(data, redactor, is_truncated), is_truncated)


def decode_text_file(data: bytes, redactor: Redactor, is_truncated: bool = False) -> str | None:
    """Return the redacted text, or None if `data` is binary."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "ignore").encode()
    if b"\0" in data:
        return None
    if is_truncated:
        data = data[: redactor.find_incomplete_match(data)]
    return redactor.redact_bytes(data).decode(errors="backslashreplace")


async def resolve_workspace_path(sandbox: AsyncSandbox, name: str) -> str:
    path = await sandbox.resolve_path(posixpath.join(WORKSPACE, name))
    if not f"{path}/".startswith(f"{WORKSPACE}/"):
        raise RefusedError(f"Files move to and from {WORKSPACE} only.")
    return path


async def read_process_output(
    sandbox: AsyncSandbox, script: str, arguments: list[str], max_bytes: int
) -> bytes:
    """Return the raw stdout of a bash script, which is killed once that exceeds `max_bytes`."""
    output, argv = bytearray(), ["bash", "-c", script, "bash", *arguments]
    try:
        async with (
            asyncio.timeout(PROCESS_TIMEOUT_SECONDS),
            aclosing(sandbox.stream_process(argv)) as chunks,  # type: ignore[type-var]
        ):
            async for chunk in chunks:
                output += chunk
                if len(output) > max_bytes:
                    break
    except TimeoutError:
        raise SandboxError(f"reading the files took over {PROCESS_TIMEOUT_SECONDS} s") from None
    return bytes(output)
