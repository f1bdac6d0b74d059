"""Which contents of a found codriver.toml the user has approved with `codriver trust`."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs


def trust_file(path: Path, content: bytes, scope_file: Path | None) -> None:
    """Replaces any earlier approval of `path`."""
    approval_path = _get_approval_path(path)
    approval_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    approval_path.touch(0o600)
    approval_path.write_text(f"{hashlib.sha256(content).hexdigest()} {_hash_file(scope_file)}")


def is_trusted(path: Path, content: bytes, scope_file: Path | None) -> bool:
    with suppress(OSError, ValueError):
        content_hash, scope_hash = _get_approval_path(path).read_text().split()
        # In this order, so that a path from untrusted content is never opened.
        if content_hash == hashlib.sha256(content).hexdigest():
            return scope_hash == _hash_file(scope_file)
    return False


def _get_approval_path(path: Path) -> Path:
    """Keyed by directory, because relative paths in the file resolve against it."""
    key = hashlib.sha256(os.fsencode(path.parent.resolve())).hexdigest()
    return platformdirs.user_data_path("codriver") / "trusted" / key


def _hash_file(path: Path | None) -> str:
    if path is None:
        return "none"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
