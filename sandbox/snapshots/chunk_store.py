"""Content-addressed storage for snapshots, in a private directory on the host.

No path from the sandbox is ever used as a path here.
"""

import hashlib
import os
import shutil
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from codriver.errors import ServiceError, UsageError
from codriver.filesystem import write_atomically
from codriver.sandbox.snapshots.manifest import Manifest, ManifestEntry

# Format 2 adds `extents` and `unsaved_reason` to a ManifestEntry. It reads format 1 unchanged.
FORMAT = 2
# Files are stored in chunks, so a growing log costs only its new end.
CHUNK_BYTES = 1 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size

T = TypeVar("T")


class _Versioned(Struct):
    format: int


class Index(_Versioned):
    latest: str | None = None
    names: dict[str, str] = {}
    # When the container of `latest` was created, if its file system records that.
    container_created_at: float | None = None


class _Snapshot(_Versioned):
    # Repeats the manifest's digests, so that pruning need not decompress it.
    digests: bytes
    manifest: bytes


class CorruptSnapshot(ServiceError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"checkpoint data is missing or damaged: {path}; restore it from a backup, or move the "
            "`checkpoints` directory aside to start with no checkpoints"
        )


class ChunkStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._snapshots, self._chunks = directory / "marks", directory / "chunks"
        # The references to each chunk from the snapshots `_counted_ids`, which are immutable, so
        # that pruning reads only the snapshots that were added or removed since the last time.
        self._reference_counts: Counter[bytes] = Counter()
        self._counted_ids: set[str] = set()

    def read_index(self) -> Index:
        path = self.directory / "index"
        return _decode_file(path, Index) if path.exists() else Index(FORMAT)

    def write_index(self, index: Index) -> None:
        write_atomically(self.directory / "index", msgspec.msgpack.encode(index), sync=True)

    def write_manifest(self, manifest: Manifest) -> str:
        """Returns the snapshot's id."""
        compressed = zlib.compress(msgspec.msgpack.encode(manifest), 1)
        digests = b"".join(entry.content for entry in manifest.values() if entry and entry.content)
        snapshot_id = "@" + hashlib.sha256(compressed).hexdigest()[:16]
        snapshot = msgspec.msgpack.encode(_Snapshot(FORMAT, digests, compressed))
        write_atomically(self._snapshots / snapshot_id, snapshot, sync=True)
        return snapshot_id

    def read_manifest(self, snapshot_id: str) -> Manifest:
        if snapshot_id not in self.list_ids():
            names = ", ".join(self.read_index().names)
            known = f"the saved ones are {names}" if names else "none is saved by name"
            raise UsageError(f"there is no snapshot {snapshot_id!r}; {known}")
        path = self._snapshots / snapshot_id
        try:
            encoded = zlib.decompress(_decode_file(path, _Snapshot).manifest)
        except zlib.error:
            raise CorruptSnapshot(path) from None
        return msgspec.msgpack.decode(encoded, type=Manifest)

    def list_ids(self) -> list[str]:
        return [path.name for path in self._snapshots.glob("@*")]

    def write_chunk(self, data: bytes) -> bytes:
        """Returns the chunk's digest."""
        digest = hashlib.sha256(data).digest()
        path = self._chunks / digest.hex()
        # A power failure can truncate a chunk.
        if not path.exists() or path.stat().st_size != len(data):
            write_atomically(path, data)
        return digest

    def read_chunks(self, digests: bytes) -> Iterator[bytes]:
        for digest in _split_digests(digests):
            path = self._chunks / digest.hex()
            if not path.exists() or hashlib.sha256(data := path.read_bytes()).digest() != digest:
                raise CorruptSnapshot(path)
            yield data

    def verify_chunks(self, entries: Mapping[bytes, ManifestEntry]) -> None:
        for entry in entries.values():
            for _ in self.read_chunks(entry.content or b""):
                pass

    def get_free_bytes(self) -> int:
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        return shutil.disk_usage(self.directory).free

    def prune_unused(self, retained_ids: Iterable[str]) -> None:
        index = self.read_index()
        retained = {*retained_ids, *index.names.values(), index.latest}
        stored, used = set(_list_directory(self._snapshots)), self._reference_counts
        if not self._counted_ids <= stored:
            # Another process has deleted a snapshot.
            self._counted_ids.clear()
            used.clear()
        for name in (stored & retained) - self._counted_ids:
            used.update(self._read_digests(name))
            self._counted_ids.add(name)
        for name in stored - retained:
            if name in self._counted_ids:
                used -= Counter(self._read_digests(name))
                self._counted_ids.remove(name)
            (self._snapshots / name).unlink()
        for name in set(_list_directory(self._chunks)) - {digest.hex() for digest in used}:
            (self._chunks / name).unlink()

    def _read_digests(self, snapshot_id: str) -> Iterator[bytes]:
        return _split_digests(_decode_file(self._snapshots / snapshot_id, _Snapshot).digests)


def _decode_file(path: Path, struct_type: type[T]) -> T:
    data = path.read_bytes()
    try:
        if (version := msgspec.msgpack.decode(data, type=_Versioned).format) > FORMAT:
            raise ServiceError(
                f"{path} has checkpoint format {version}, and this codriver reads up to {FORMAT}; "
                "upgrade codriver"
            )
        return msgspec.msgpack.decode(data, type=struct_type)
    except msgspec.DecodeError:
        raise CorruptSnapshot(path) from None


def _list_directory(directory: Path) -> list[str]:
    return os.listdir(directory) if directory.exists() else []


def _split_digests(digests: bytes) -> Iterator[bytes]:
    return (digests[i : i + _DIGEST_BYTES] for i in range(0, len(digests), _DIGEST_BYTES))
