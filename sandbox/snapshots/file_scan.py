"""Finds the paths that changed between two listings, from their metadata alone. No I/O."""

from typing import NamedTuple

from codriver.sandbox.snapshots.listing import FileMetadata, Listing, format_paths
from codriver.sandbox.snapshots.manifest import ImageFiles


class FileScan(NamedTuple):
    # None if the sandbox could not be listed. No change is reported then.
    listing: Listing | None = None
    # Supplies the contents of directories that an earlier scan pruned.
    image: ImageFiles | None = None

    def list_changed_since(self, earlier: "FileScan") -> list[str]:
        """The paths that were created, changed or deleted."""
        new, old = self.listing, earlier.listing
        if not (new and old) or new is old:
            return []
        old_entries = old.entries
        if self.image:
            entered = old.pruned_directories - new.pruned_directories
            old_entries = self.image.list_descendants(entered, new.pruned_directories) | old_entries
        changed = old_entries.keys() - new.entries.keys()
        for path, metadata in new.entries.items() - old_entries.items():
            if path not in old_entries or _is_modified(old_entries[path], metadata, new.created_at):
                changed.add(path)
        return format_paths(changed)


def _is_modified(old: FileMetadata, new: FileMetadata, container_created_at: float) -> bool:
    # A directory's contents are reported separately, so its timestamps are ignored.
    if new.is_directory:
        return old.access != new.access
    return not old.matches(new) or new.ctime > container_created_at
