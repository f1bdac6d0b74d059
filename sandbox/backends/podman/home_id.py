"""The id that ties containers to a home. A moved home keeps its id, and a copy gets a new one."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import platformdirs
from msgspec import Meta, Struct

from codriver.filesystem import lock_file, write_atomically
from codriver.sandbox.protocol import SandboxError

ID_FILE = "home-id.json"


class _Identity(Struct, frozen=True):
    id: Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")]
    # Where the home directory was when it was last used.
    path: bytes
    device: int
    inode: int


def get_home_id(home: Path) -> str:
    """Creates the home and its id if necessary."""
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock_file(home):
            return _update_identity(home.resolve())
    except OSError as error:
        raise SandboxError(f"cannot use {home}: {error.strerror}; check --home") from None
    except msgspec.MsgspecError as error:
        raise SandboxError(
            f"cannot read {home / ID_FILE}: {error}; restore it from a backup, or remove it"
        ) from None


def _update_identity(home: Path) -> str:
    stat, path = home.stat(), os.fsencode(home)
    try:
        stored = _read_identity(home)
    except FileNotFoundError:
        stored = None
    if stored and not _is_copy(home, stored):
        home_id = stored.id
        if stored.path != path:
            write_atomically(_get_location_file(home_id), path, sync=True)
    elif not stored and any((home / name).is_dir() for name in ("sandboxes", "throwaways")):
        # A home without the file has containers that are named after its path.
        home_id = hashlib.sha256(path).hexdigest()[:12]
    else:
        home_id = os.urandom(6).hex()
    current = _Identity(home_id, path, stat.st_dev, stat.st_ino)
    if current != stored:
        write_atomically(home / ID_FILE, msgspec.json.encode(current), sync=True)
    return home_id


def _is_copy(home: Path, stored: _Identity) -> bool:
    known_paths = [stored.path]
    with suppress(OSError):
        known_paths.append(_get_location_file(stored.id).read_bytes())
    for other in (Path(os.fsdecode(path)) for path in known_paths):
        with suppress(OSError, msgspec.MsgspecError):
            identity = _read_identity(other)
            # A copy that was never opened still names another path as its own.
            is_owner = identity.id == stored.id and identity.path == os.fsencode(other)
            if is_owner and not other.samefile(home):
                return True
    # A rename keeps the inode. The original may have been renamed too, and not opened since.
    stat = home.stat()
    is_relocated = stored.path != os.fsencode(home)
    return is_relocated and stat.st_dev == stored.device and stat.st_ino != stored.inode


def _get_location_file(home_id: str) -> Path:
    """Holds a moved home's path, which older copies of that home cannot know."""
    return platformdirs.user_state_path("codriver") / "moved-homes" / home_id


def _read_identity(home: Path) -> _Identity:
    return msgspec.json.decode((home / ID_FILE).read_bytes(), type=_Identity)
