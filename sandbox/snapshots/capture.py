"""One snapshot's passes over a sandbox's files, and the limits on what a pass can save."""

import asyncio
import time

from msgspec.structs import replace

from codriver.errors import ServiceError, UsageError
from codriver.sandbox.snapshots.chunk_store import ChunkStore
from codriver.sandbox.snapshots.listing import (
    MAX_PATH_BYTES,
    FileMetadata,
    Listing,
    format_paths,
    is_below,
    iter_ancestors,
)
from codriver.sandbox.snapshots.manifest import Manifest, ManifestEntry, join_hard_links
from codriver.sandbox.snapshots.transfer import FileTransfer

# The resolution of file timestamps. After this interval, any write changes the file's ctime.
CLOCK_TICK_SECONDS = 0.011
# The room's log shares the disk.
MAX_FREE_DISK_FRACTION = 0.9

TOO_LARGE = "too large for the free disk space"
TOO_DEEP = f"holds a path longer than {MAX_PATH_BYTES} bytes"
TOO_MANY = "holds too many files"


class Capture:
    """With `partial`, a path over a limit gets an `unsaved_reason`. Without, it is an error."""

    def __init__(self, transfer: FileTransfer, store: ChunkStore, partial: bool) -> None:
        self._transfer, self._store, self._partial = transfer, store, partial
        self._excluded: set[bytes] = set()

    async def list_files(self) -> Listing:
        listing = await self._transfer.list_files(self._excluded)
        image = await self._transfer.load_image_files(listing.created_at)
        # A pruned directory that the image lacks was moved there, so its contents are unknown.
        if not all(image.has_file(it, listing.entries[it]) for it in listing.pruned_directories):
            listing = await self._transfer.list_files(self._excluded, include_image=True)
        mapped_paths = await self._transfer.list_mapped_files() & listing.entries.keys()
        if mapped := {listing.entries[path] for path in mapped_paths}:
            # A unique stamp makes this listing differ from any other, so the file is read again.
            suffix = b"-%d" % time.time_ns()
            entries = {
                path: it._replace(change_stamp=it.change_stamp + suffix) if it in mapped else it
                for path, it in listing.entries.items()
            }
            listing = listing._replace(entries=entries)
        return listing

    async def save_files(
        self, listing: Listing, previous: Manifest, restored: Manifest | None = None
    ) -> Manifest:
        """Reads the files of `listing` that neither `previous` nor `restored` holds."""
        if reasons := self._find_unsaved_directories(listing):
            kept = {path: it for path, it in listing.entries.items() if not is_below(path, reasons)}
            listing = Listing(kept, listing.created_at, listing.pruned_directories & kept.keys())
        image = await self._transfer.load_image_files()
        manifest, unread = image.build_manifest(listing, previous)
        for path, entry in (restored or {}).items():
            if entry and path in unread and unread[path].matches(entry.metadata):
                manifest[path] = replace(entry, metadata=unread.pop(path), hard_link=b"")
        reasons |= dict.fromkeys(await self._find_oversized_files(unread), TOO_LARGE)
        for path in reasons.keys() & listing.entries.keys():
            manifest[path] = ManifestEntry(listing.entries[path], b"", unsaved_reason=reasons[path])
            unread.pop(path, None)
        if unread:
            await asyncio.sleep(CLOCK_TICK_SECONDS)
            manifest |= await self._transfer.save_files(unread, self._store)
        join_hard_links(manifest)
        return manifest

    def _find_unsaved_directories(self, listing: Listing) -> dict[bytes, str]:
        reasons = dict.fromkeys(self._excluded, TOO_MANY)
        for path in listing.entries:
            if len(path) > MAX_PATH_BYTES:
                directory = next(it for it in iter_ancestors(path) if len(it) <= MAX_PATH_BYTES)
                reasons[directory] = TOO_DEEP
        if reasons and not self._partial:
            path, reason = next(iter(reasons.items()))
            raise UsageError(
                f"no checkpoint can hold {abbreviate_path(format_paths([path])[0])}: it {reason}; "
                "remove or move its contents"
            )
        return reasons

    async def _find_oversized_files(self, unread: dict[bytes, FileMetadata]) -> list[bytes]:
        """The fewest, largest files to omit so that the others fit in the free disk space."""
        free_bytes = self._store.get_free_bytes()
        budget = free_bytes * MAX_FREE_DISK_FRACTION
        if sum(metadata.size for metadata in unread.values()) <= budget:
            return []
        disk_usage = await self._transfer.measure_disk_usage(unread)
        sizes = {path: min(it.size, disk_usage.get(path, 0)) for path, it in unread.items()}
        remaining_bytes = total_bytes = sum(sizes.values())
        oversized = []
        for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if remaining_bytes > budget:
                oversized.append(path)
                remaining_bytes -= sizes[path]
        if oversized and not self._partial:
            (largest,) = format_paths(oversized[:1])
            raise ServiceError(
                f"a checkpoint needs {total_bytes >> 20} MB and the disk has {free_bytes >> 20} MB "
                f"free; free some space, or remove large files such as {largest}"
            )
        return oversized


def abbreviate_path(path: str, max_length: int = 100) -> str:
    return path if len(path) <= max_length else f"{path[:max_length]}…"
