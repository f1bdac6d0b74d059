"""Lists, reads and writes a sandbox's files for snapshots, even if its own tools are deleted.

The sandbox's `find` and `tar` are tried first, as they start quickly. If they fail, the image's run
in a helper container, which reaches the sandbox's files through /proc/1/root.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from itertools import chain
from typing import Protocol, TypeVar

from codriver.filesystem import write_atomically
from codriver.sandbox.backends.protocol import SandboxBackend
from codriver.sandbox.protocol import SandboxError, SandboxSpec
from codriver.sandbox.snapshots import listing
from codriver.sandbox.snapshots.archive import TarReader, build_tar_stream
from codriver.sandbox.snapshots.chunk_store import CHUNK_BYTES, ChunkStore
from codriver.sandbox.snapshots.listing import ContainerCreation, FileMetadata, Listing
from codriver.sandbox.snapshots.manifest import ImageFiles, Manifest, ManifestEntry, RestorePlan
from codriver.sandbox.streams import ProcessStreamer, coalesce_chunks

# About 800,000 paths.
MAX_LISTING_BYTES = 100 << 20
LISTING_TIMEOUT_SECONDS = 60
MAX_CACHED_IMAGES = 4
# Without overlayfs a scan walks every directory, and these are too slow for every command.
LARGE_DIRECTORIES = ("usr", "var")

# Status 1 means that a file changed as it was read. The next snapshot reads it again.
READ_SCRIPT = """
tar c --format=gnu --sparse --hard-dereference --no-recursion --ignore-failed-read \
    --warning=none --null -T - || (($? == 1))
"""
# Status 123 means that a file was deleted meanwhile.
DISK_USAGE_SCRIPT = r"xargs -0r stat --printf='%n\0%b\0' -- || (($? == 123))"
STAT_BLOCK_BYTES = 512
# Prints the path of each shared, writable memory mapping. Processes may exit meanwhile.
LIST_MAPPED_SCRIPT = r"cat /proc/[0-9]*/maps | sed -n 's|^[^ ]* rw.s [^/]*/|/|p'"
CLEAR_WORKSPACE_SCRIPT = "find workspace -mindepth 1 -delete || exit\n"
# Standard input holds four parts. The arguments give the lengths of the first three.
# The last path to remove is a dummy: in truncated input, half a path could name a directory.
WRITE_SCRIPT = """
set -eo pipefail
unpack() { tar x -pP --numeric-owner --warning=none "$@"; }
head -c "$1" | head -zn -1 | xargs -0r rm -rf --
(($2 == 0)) || head -c "$2" | tar c -C / --format=posix --xattrs --no-recursion --null -T - |
    unpack --xattrs --xattrs-include=security.capability
head -c "$3" | unpack --overwrite
unpack
"""

T = TypeVar("T")
# Runs a script in the sandbox's root directory with the given stdin, and streams its stdout.
ScriptRunner = Callable[[str, Iterable[bytes]], AsyncIterator[bytes]]


class SnapshotTarget(ProcessStreamer, Protocol):
    """The part of a sandbox session that snapshots use."""

    spec: SandboxSpec
    backend: SandboxBackend

    @property
    def freeze_processes(self) -> Callable[[], AbstractAsyncContextManager[None]]: ...

    async def recreate(self) -> None: ...


class ListingOverflow(SandboxError):
    """A listing exceeded MAX_LISTING_BYTES or LISTING_TIMEOUT_SECONDS."""

    def __init__(self, message: str, partial_output: bytes) -> None:
        super().__init__(message)
        self.partial_output = partial_output


class FileTransfer:
    def __init__(self, sandbox: SnapshotTarget) -> None:
        self._sandbox = sandbox
        self._creation: ContainerCreation | None = None
        self._last_listing: tuple[bytes, ContainerCreation, Listing] | None = None
        self._image: tuple[float | None, ImageFiles] | None = None

    @property
    def container_created_at(self) -> float | None:
        """As of the last listing. None without overlayfs, where it changes at every start."""
        return self._creation.timestamp if self._creation and self._creation.is_overlay else None

    async def refresh_creation_time(self) -> None:
        self._creation = await self._run_with_fallback(_read_creation_time)

    async def list_files(self, excluded: set[bytes], include_image: bool = False) -> Listing:
        """Returns the same object while nothing changes.

        It does not enter the directories in `excluded`, and adds those with too many entries.
        """
        assert self._creation
        creation = ContainerCreation(self._creation.timestamp) if include_image else self._creation

        async def run_find(run: ScriptRunner) -> Listing:
            while True:
                script = listing.build_find_script(creation, sorted(excluded))
                try:
                    return self._parse_listing(await _collect_output(run(script, ())), creation)
                except ListingOverflow as overflow:
                    directory = await asyncio.to_thread(
                        listing.select_largest_directory, overflow.partial_output
                    )
                    if directory is None or directory in excluded:
                        raise
                    excluded.add(directory)

        return await self._run_with_fallback(run_find)

    async def list_mapped_files(self) -> set[bytes]:
        """A write through a shared memory mapping may not update the file's ctime."""
        script = f"export LC_ALL=C; {LIST_MAPPED_SCRIPT}"
        output = await self._run_with_fallback(lambda run: _collect_output(run(script, ())))
        return {line.replace(rb"\012", b"\n") for line in output.split(b"\n")}

    async def measure_disk_usage(self, paths: Iterable[bytes]) -> dict[bytes, int]:
        """The allocated bytes of each path. The holes of a sparse file take none."""
        stdin = [_encode_paths(paths)]

        async def run_stat(run: ScriptRunner) -> dict[bytes, int]:
            fields = (await _collect_output(run(DISK_USAGE_SCRIPT, stdin))).split(b"\0")[:-1]
            pairs = zip(fields[::2], fields[1::2], strict=True)
            return {name[1:]: int(block_count) * STAT_BLOCK_BYTES for name, block_count in pairs}

        return await self._run_with_fallback(run_stat)

    async def scan_files(self) -> Listing:
        """Runs one process. An outdated creation time only makes it walk more directories."""
        self._creation = self._creation or await _read_creation_time(self._run_in_sandbox)
        skipped = () if self._creation.is_overlay else LARGE_DIRECTORIES
        chunks = self._sandbox.stream_process(listing.build_find_argv("/", self._creation, skipped))
        return self._parse_listing(await _collect_output(chunks), self._creation)

    async def load_image_files(self, created_at: float | None = None) -> ImageFiles:
        """A different `created_at` means a different container, which may have another image."""
        if not self._image or created_at not in (None, self._image[0]):
            self._image = created_at, ImageFiles(await self._list_image())
        return self._image[1]

    async def save_files(self, files: dict[bytes, FileMetadata], store: ChunkStore) -> Manifest:
        """Omits files that are deleted meanwhile."""

        async def read_archive(run: ScriptRunner) -> Manifest:
            saved: Manifest = {}
            reader = TarReader(run(READ_SCRIPT, [_encode_paths(files)]))
            async for name, header in reader.iter_members():
                chunks = reader.iter_content(header, CHUNK_BYTES)
                digests = b"".join([store.write_chunk(chunk) async for chunk in chunks])
                if header.isreg() and (metadata := files.get(name[1:])):
                    size = reader.extents[-1][0] if reader.extents else header.size
                    metadata = metadata._replace(mtime_and_size=b"%s %d" % (metadata.mtime, size))
                    saved[name[1:]] = ManifestEntry(metadata, digests, extents=reader.extents)
            return saved

        return await self._run_with_fallback(read_archive)

    async def apply_plan(self, plan: RestorePlan, store: ChunkStore) -> None:
        parts = [_encode_paths([*plan.remove, b"/dummy"]), _encode_paths(plan.copy_from_image)]
        parts.append(b"".join(build_tar_stream(plan.overwrite, store.read_chunks)))
        script = "set -- " + " ".join(str(len(part)) for part in parts) + WRITE_SCRIPT
        if plan.clear_workspace:
            script = CLEAR_WORKSPACE_SCRIPT + script

        async def write_files(run: ScriptRunner) -> None:
            archive = build_tar_stream(plan.write, store.read_chunks)
            async for _ in run(script, chain(parts, archive)):
                pass

        prefixes = tuple(f"/{name}/".encode() for name in listing.WORK_DIRECTORIES)
        paths = chain(plan.remove, plan.write)
        # The sandbox's tools may break while they replace system files.
        if plan.copy_from_image or not all((path + b"/").startswith(prefixes) for path in paths):
            await write_files(self._run_in_helper)
        else:
            await self._run_with_fallback(write_files)

    async def _run_with_fallback(self, operation: Callable[[ScriptRunner], Awaitable[T]]) -> T:
        with suppress(SandboxError, ValueError):
            return await operation(self._run_in_sandbox)
        return await operation(self._run_in_helper)

    def _run_in_sandbox(self, script: str, stdin: Iterable[bytes]) -> AsyncIterator[bytes]:
        argv = ["bash", "-c", f"cd / || exit\n{script}"]
        return self._sandbox.stream_process(argv, stdin=coalesce_chunks(stdin))

    def _run_in_helper(self, script: str, stdin: Iterable[bytes]) -> AsyncIterator[bytes]:
        argv = ["bash", "-c", f"cd /proc/1/root || exit\n{script}"]
        return self._sandbox.backend.stream_helper_process(argv, coalesce_chunks(stdin))

    def _parse_listing(self, output: bytes, creation: ContainerCreation) -> Listing:
        if not self._last_listing or self._last_listing[:2] != (output, creation):
            self._last_listing = output, creation, listing.parse_listing(output, creation)
        return self._last_listing[2]

    async def _list_image(self) -> Listing:
        backend, directory = self._sandbox.backend, self._sandbox.spec.home / "images"
        cache_path = directory / f"listing-{listing.FORMAT}-{await backend.get_image_id()}"
        with suppress(OSError, ValueError):
            return listing.parse_listing(cache_path.read_bytes(), ContainerCreation())
        output = await backend.run_in_image(listing.build_find_argv("/", ContainerCreation()))
        # A failure to cache the listing is not an error.
        with suppress(OSError):
            write_atomically(cache_path, output, sync=True)
            by_age = sorted(directory.glob("listing-*"), key=lambda path: path.stat().st_mtime)
            for path in by_age[:-MAX_CACHED_IMAGES]:
                path.unlink()
        return listing.parse_listing(output, ContainerCreation())


async def _read_creation_time(run: ScriptRunner) -> ContainerCreation:
    output = await _collect_output(run(listing.CREATION_TIME_SCRIPT, ()))
    timestamp, _, file_system = output.partition(b" ")
    return ContainerCreation(float(timestamp), is_overlay=bool(file_system))


async def _collect_output(chunks: AsyncIterator[bytes]) -> bytes:
    output = bytearray()
    try:
        async with asyncio.timeout(LISTING_TIMEOUT_SECONDS):
            async for chunk in chunks:
                output += chunk
                if len(output) > MAX_LISTING_BYTES:
                    message = "the sandbox has too many files to list; remove some"
                    raise ListingOverflow(message, bytes(output))
    except TimeoutError:
        message = f"listing the sandbox's files took over {LISTING_TIMEOUT_SECONDS} s"
        raise ListingOverflow(message, bytes(output)) from None
    return bytes(output)


def _encode_paths(paths: Iterable[bytes]) -> bytes:
    return b"".join(b".%s\0" % path for path in paths)
