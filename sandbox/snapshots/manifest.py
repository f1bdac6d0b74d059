"""A manifest records how a sandbox's files differ from its image. No I/O."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from codriver.sandbox.snapshots.listing import FileMetadata, Listing, get_parent, is_below

# These are bind mounts, so they can be written to but neither removed nor replaced.
MOUNTED_FILES = (b"/etc/hostname", b"/etc/resolv.conf")
_NEVER_REMOVED = (b"/workspace", *MOUNTED_FILES)
# Files, directories, symbolic links and FIFOs. Sockets and devices cannot be recreated.
_SAVED_FILE_TYPES = b"fdlp"

# The (offset, length) of each data region of a sparse file, then (file size, 0).
Extents = tuple[tuple[int, int], ...]


class ManifestEntry(Struct, frozen=True, array_like=True, gc=False):
    """Stored by position: add fields at the end, with defaults."""

    metadata: FileMetadata
    # The digests of its chunks. None stands for the content of the image's file at this path.
    content: bytes | None
    # The first path of its group of hard links, unless this is that path.
    hard_link: bytes = b""
    # Of a sparse file, whose `content` holds only these regions.
    extents: Extents = ()
    # Why the file's content, or everything below the directory, could not be saved.
    unsaved_reason: str = ""


# None marks a path of the image that is deleted.
Manifest = dict[bytes, ManifestEntry | None]


class FileVersions(NamedTuple):
    """One path in two snapshots. None means that it is absent."""

    path: bytes
    old: ManifestEntry | None
    new: ManifestEntry | None


class RestorePlan(NamedTuple):
    remove: list[bytes]
    copy_from_image: list[bytes]
    overwrite: dict[bytes, ManifestEntry]
    write: dict[bytes, ManifestEntry]
    # /workspace is a mount point, so it is emptied where another directory would be removed.
    clear_workspace: bool = False


class ImageFiles:
    """The files of a container image: the base that a manifest is relative to."""

    def __init__(self, listing: Listing) -> None:
        self._entries: dict[bytes, ManifestEntry] = {}
        self._children: dict[bytes, list[bytes]] = defaultdict(list)
        for path, metadata in listing.entries.items():
            is_mounted = path == b"/" or path in MOUNTED_FILES or path.startswith(b"/workspace/")
            if not is_mounted and metadata.access[0] in _SAVED_FILE_TYPES:
                self._entries[path] = ManifestEntry(metadata, None if metadata.has_content else b"")
                self._children[get_parent(path)].append(path)

    def has_file(self, path: bytes, metadata: FileMetadata) -> bool:
        return path in self._entries and self._entries[path].metadata.matches(metadata)

    def list_descendants(
        self, directories: Iterable[bytes], pruned: set[bytes]
    ) -> dict[bytes, FileMetadata]:
        """Everything below `directories`, without entering those in `pruned`."""
        descendants, pending = {}, list(directories)
        while pending:
            for path in self._children.get(pending.pop(), ()):
                descendants[path] = self._entries[path].metadata
                if path not in pruned:
                    pending.append(path)
        return descendants

    def build_manifest(
        self, listing: Listing, previous: Manifest
    ) -> tuple[Manifest, dict[bytes, FileMetadata]]:
        """The manifest of `listing` and, separately, the files whose content must be read."""
        manifest: Manifest = {}
        unread, entries = {}, listing.entries
        for path, metadata in entries.items():
            known = previous.get(path)
            if known and known.metadata == metadata and not known.unsaved_reason:
                manifest[path] = known
            elif path == b"/" or metadata.access[0] not in _SAVED_FILE_TYPES:
                continue
            elif not metadata.has_content:
                if not self.has_file(path, metadata):
                    manifest[path] = ManifestEntry(metadata, b"")
            elif known or metadata.ctime > listing.created_at or not self.has_file(path, metadata):
                unread[path] = metadata
        for path in self.list_descendants([b"/"], listing.pruned_directories):
            if path not in entries or entries[path].access[0] not in _SAVED_FILE_TYPES:
                manifest[path] = None
        return manifest, unread

    def get_entry(self, manifest: Manifest, path: bytes) -> ManifestEntry | None:
        return manifest.get(path, self._entries.get(path))

    def list_changed(self, old: Manifest, new: Manifest) -> list[bytes]:
        """The paths that differ in more than their timestamps."""
        paths, get_entry = old.keys() | new.keys(), self.get_entry
        return [path for path in paths if _is_different(get_entry(old, path), get_entry(new, path))]

    def plan_restore(self, current: Manifest, target: Manifest) -> RestorePlan:
        """The minimal changes that turn `current` into `target`."""
        stale = set(self.list_changed(current, target))
        for path in (current.keys() | target.keys()) - set(MOUNTED_FILES):
            old, new = self.get_entry(current, path), self.get_entry(target, path)
            if old and new and old.metadata.mtime != new.metadata.mtime:
                stale.add(path)
        # What `target` does not hold is left unchanged, including a directory's contents.
        unsaved = find_unsaved(target)
        # The contents of these directories are unknown, so they are removed and rebuilt.
        rebuilt = find_unsaved(current).keys() - unsaved.keys()
        rebuilt = {path for path in rebuilt if (it := current[path]) and it.metadata.is_directory}
        stale |= rebuilt
        stale |= {path for path, entry in target.items() if entry and entry.hard_link in stale}
        # Writing in a directory changes its mtime, which must then be restored too.
        stale |= {get_parent(path) for path in stale} - {b"/"}
        stale = {path for path in stale if path not in unsaved and not is_below(path, unsaved)}

        plan = RestorePlan([], [], {}, {}, b"/workspace" in rebuilt & stale)
        for path in sorted(stale, key=lambda path: path.split(b"/")):
            old, new = self.get_entry(current, path), self.get_entry(target, path)
            is_same_type = old and new and old.metadata.file_type == new.metadata.file_type
            if old and (path in rebuilt or not is_same_type) and path not in _NEVER_REMOVED:
                plan.remove.append(path)
            if new and new.content is None:
                plan.copy_from_image.append(path)
            elif new:
                (plan.overwrite if path in MOUNTED_FILES else plan.write)[path] = new
        return plan


def find_unsaved(manifest: Manifest) -> dict[bytes, str]:
    """The reason for each path whose contents `manifest` does not hold."""
    return {path: it.unsaved_reason for path, it in manifest.items() if it and it.unsaved_reason}


def join_hard_links(manifest: Manifest) -> None:
    groups = defaultdict(list)
    for path, entry in manifest.items():
        if entry and entry.content is not None and entry.metadata.is_hard_link:
            groups[entry.metadata].append((path, entry))
    for members in groups.values():
        # The order in which a restore writes them.
        members.sort(key=lambda member: (bool(member[1].unsaved_reason), member[0].split(b"/")))
        (first, entry), *others = members
        manifest[first] = replace(entry, hard_link=b"")
        manifest.update((path, replace(entry, hard_link=first)) for path, _ in others)


def _is_different(old: ManifestEntry | None, new: ManifestEntry | None) -> bool:
    if not (old and new):
        return old is not new
    if old.unsaved_reason or new.unsaved_reason:
        # Without the contents, only the metadata can be compared.
        return not old.metadata.matches(new.metadata)
    key = attrgetter("metadata.access", "metadata.link_target", "content", "hard_link", "extents")
    return key(old) != key(new)
