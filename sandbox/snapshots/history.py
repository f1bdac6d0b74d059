"""Takes, names, compares and restores a sandbox's snapshots."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from msgspec.structs import replace

from codriver.errors import ServiceError, UsageError
from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.snapshots.capture import Capture
from codriver.sandbox.snapshots.chunk_store import ChunkStore
from codriver.sandbox.snapshots.file_scan import FileScan
from codriver.sandbox.snapshots.listing import Listing, format_paths, is_below
from codriver.sandbox.snapshots.manifest import (
    MOUNTED_FILES,
    FileVersions,
    Manifest,
    ManifestEntry,
    RestorePlan,
    find_unsaved,
)
from codriver.sandbox.snapshots.transfer import FileTransfer, ListingOverflow, SnapshotTarget


class Snapshots:
    def __init__(self, sandbox: SnapshotTarget) -> None:
        self._sandbox = sandbox
        self._transfer = FileTransfer(sandbox)
        self._store = ChunkStore(sandbox.backend.state.path / "checkpoints")
        self._lock = asyncio.Lock()
        self._latest: tuple[str, Manifest] | None = None
        self._latest_listing: Listing | None = None
        self._last_scan = FileScan()

    async def take(self, name: str | None = None, *, partial: bool = False) -> str:
        """Returns the snapshot's id. A snapshot with a `name` is never pruned.

        A path that cannot be saved is an error, unless `partial`: see `list_unsaved`.
        """
        if name is not None and not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise UsageError(
                f"{name!r} cannot name a snapshot: use up to 64 letters, digits, . _ -"
            )
        async with self._lock_store():
            if name in self.list_names():
                raise UsageError(f"a snapshot is called {name} already; choose another name")
            snapshot_id, _ = await self._take_snapshot(partial=partial)
            if name:
                self.set_name(name, snapshot_id)
            return snapshot_id

    async def restore(self, mark: str, *, partial: bool = False) -> list[str]:
        """Restores the snapshot with the id or name `mark`, and returns the changed paths.

        With `partial`, it may destroy unsaved paths.
        """
        async with self._lock_store():
            target = self._store.read_manifest(self.resolve_id(mark))
            current_id, current = await self._take_snapshot(partial=partial)
            image = await self._transfer.load_image_files()
            if any(plan := image.plan_restore(current, target)):
                await asyncio.to_thread(self._store.verify_chunks, plan.write | plan.overwrite)
                with self._name_rollback_snapshot(current_id):
                    await self._transfer.apply_plan(plan, self._store)
                paths = (*plan.copy_from_image, *plan.write)
                await self._take_snapshot({path: image.get_entry(target, path) for path in paths})
            return format_paths(image.list_changed(current, target))

    async def reset_sandbox(self) -> None:
        """Replaces the container with a new one from the image, and empties /workspace."""
        async with self._lock_store():
            with suppress(ListingOverflow):
                await self._take_snapshot()
            with self._name_rollback_snapshot(self.get_latest_id()):
                await self._sandbox.recreate()
                plan = RestorePlan([], [], {}, {}, clear_workspace=True)
                await self._transfer.apply_plan(plan, self._store)
                await self._take_snapshot()

    async def list_unsaved(self, snapshot_id: str, target_id: str | None = None) -> dict[str, str]:
        """The reason for each path whose contents `snapshot_id` does not hold.

        With `target_id`, only the paths that a restore of that snapshot would destroy.
        """
        async with self._lock_store():
            manifest = await self._load_manifest(snapshot_id)
            reasons = find_unsaved(manifest)
            if reasons and target_id:
                image = await self._transfer.load_image_files()
                plan = image.plan_restore(manifest, await self._load_manifest(target_id))
                affected = {*plan.remove, *plan.copy_from_image, *plan.overwrite, *plan.write}
                reasons = {path: reason for path, reason in reasons.items() if path in affected}
            return {format_paths([path])[0]: reason for path, reason in reasons.items()}

    async def is_container_replaced(self) -> bool:
        """Whether the latest snapshot was taken in a container that no longer exists."""
        index, recreated = self._store.read_index(), self._sandbox.backend.recreated
        if recreated or index.container_created_at is None:
            return bool(index.latest) and recreated
        await self._transfer.refresh_creation_time()
        return self._transfer.container_created_at not in (None, index.container_created_at)

    async def merge_lost_files(self, lost_id: str, current_id: str) -> str:
        """Stores `lost_id` overlaid with the files that outlived its container. Returns the id."""
        async with self._lock_store():
            lost, current = [await self._load_manifest(it) for it in (lost_id, current_id)]
            workspace = [] if self._sandbox.backend.workspace_recreated else [b"/workspace"]
            intact = {*MOUNTED_FILES, *workspace}

            def is_intact(path: bytes) -> bool:
                return path in intact or is_below(path, intact)

            merged = {path: entry for path, entry in lost.items() if not is_intact(path)}
            merged |= {path: entry for path, entry in current.items() if is_intact(path)}
            return await asyncio.to_thread(self._store.write_manifest, merged)

    async def list_changed(self, old_id: str, new_id: str) -> list[str]:
        return list(await self.compare_files(old_id, new_id))

    async def compare_files(self, old_id: str, new_id: str) -> dict[str, FileVersions]:
        """The two versions of each path that differs in more than its timestamps."""
        async with self._lock_store():
            old, new = [await self._load_manifest(it) for it in (old_id, new_id)]
            image = await self._transfer.load_image_files()
        versions = {
            format_paths([path])[0]: FileVersions(
                path, image.get_entry(old, path), image.get_entry(new, path)
            )
            for path in image.list_changed(old, new)
        }
        return {name: versions[name] for name in format_paths(it.path for it in versions.values())}

    async def read_content(self, path: bytes, entry: ManifestEntry) -> bytes:
        """The content of a regular file that is neither sparse nor unsaved."""
        if entry.content is None:
            return await self._sandbox.backend.run_in_image(["cat", "--", os.fsdecode(path)])
        async with self._lock_store():
            return await asyncio.to_thread(b"".join, self._store.read_chunks(entry.content))

    def get_latest_id(self) -> str | None:
        return self._store.read_index().latest

    def resolve_id(self, id_or_name: str) -> str:
        return self._store.read_index().names.get(id_or_name, id_or_name)

    def list_names(self) -> list[str]:
        return list(self._store.read_index().names)

    def list_ids(self) -> list[str]:
        return self._store.list_ids()

    def set_name(self, name: str, snapshot_id: str) -> None:
        index = self._store.read_index()
        self._store.write_index(replace(index, names=index.names | {name: snapshot_id}))

    def remove_name(self, name: str) -> None:
        index = self._store.read_index()
        index.names.pop(name, None)
        self._store.write_index(index)

    def prune_unused(self, retained_ids: Iterable[str]) -> None:
        """Deletes every snapshot except `retained_ids`, the named ones and the latest."""
        # A snapshot in progress has chunks that no manifest refers to yet.
        if not self._lock.locked():
            self._store.prune_unused(retained_ids)

    async def scan_files(self) -> FileScan:
        """Copies nothing, and is fast enough to follow every command."""
        previous, image = self._last_scan
        try:
            listing = await self._transfer.scan_files()
            if previous and previous.pruned_directories - listing.pruned_directories:
                image = await self._transfer.load_image_files(listing.created_at)
        except (SandboxError, ValueError):
            # The command that broke the sandbox reports the error.
            return FileScan()
        self._last_scan = FileScan(listing, image)
        return self._last_scan

    async def _load_manifest(self, snapshot_id: str) -> Manifest:
        if self._latest and self._latest[0] == snapshot_id:
            return self._latest[1]
        return await asyncio.to_thread(self._store.read_manifest, self.resolve_id(snapshot_id))

    async def _take_snapshot(
        self, restored: Manifest | None = None, partial: bool = True
    ) -> tuple[str, Manifest]:
        """`restored` holds the files that a restore has just written, which are not read back."""
        store, latest_id = self._store, self.get_latest_id()
        if latest_id != (self._latest and self._latest[0]):
            self._latest = (latest_id, store.read_manifest(latest_id)) if latest_id else None
            self._latest_listing = None
        previous = self._latest[1] if self._latest else {}
        capture = Capture(self._transfer, store, partial)
        await self._transfer.refresh_creation_time()
        listing = await capture.list_files()
        if self._latest and listing is self._latest_listing:
            return self._latest
        manifest = await capture.save_files(listing, previous, restored)
        # If a second listing is equal, the files were in that state at one instant.
        is_changing = manifest != previous and await capture.list_files() != listing
        if is_changing:
            async with self._sandbox.freeze_processes():
                listing = await capture.list_files()
                manifest = await capture.save_files(listing, manifest)
        if not self._latest or manifest != previous:
            latest_id = await asyncio.to_thread(store.write_manifest, manifest)
            index, created_at = store.read_index(), self._transfer.container_created_at
            store.write_index(replace(index, latest=latest_id, container_created_at=created_at))
            self._latest = latest_id, manifest
        if is_changing:
            # Frees the chunks that only the first pass refers to.
            store.prune_unused(store.list_ids())
        # An unsaved path is retried, as disk space may have been freed.
        self._latest_listing = None if find_unsaved(manifest) else listing
        return self._latest

    @contextmanager
    def _name_rollback_snapshot(self, snapshot_id: str | None) -> Iterator[None]:
        """Names `snapshot_id` until the block succeeds, so that it survives a crash or an error."""
        if snapshot_id is None:
            yield
            return
        name = f"before-restore-{snapshot_id[1:7]}"
        was_named = name in self.list_names()
        self.set_name(name, snapshot_id)
        try:
            yield
        except (ServiceError, OSError) as error:
            raise ServiceError(f"{error}. The files as they were are the snapshot {name}") from None
        if not was_named:
            self.remove_name(name)

    @asynccontextmanager
    async def _lock_store(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                yield
            except OSError as error:
                # The chunks of the incomplete snapshot would keep the disk full.
                with suppress(OSError):
                    self._store.prune_unused(self.list_ids())
                raise ServiceError(
                    f"cannot store a checkpoint in {self._store.directory}: {error.strerror}; "
                    "free some space there. Earlier checkpoints are kept"
                ) from None
