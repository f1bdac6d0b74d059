"""Stores the attempts of an unfinished run, so that the same command can resume it."""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import BinaryIO

import msgspec

from codriver.bridge.bench.task_attempt import Attempt
from codriver.errors import ServiceError, UsageError

# A change in any of these can change a score.
SCORED_PACKAGES = ("bridge.bench", "bridge.harness", "bridge.models", "prompts", "sandbox")


def hash_values(*values: object) -> str:
    # The iteration order of a set differs between processes.
    encoded = msgspec.json.encode(values, enc_hook=str, order="deterministic")
    return hashlib.sha256(encoded).hexdigest()[:24]


def hash_source_code() -> str:
    directories = (Path(str(files(f"codriver.{package}"))) for package in SCORED_PACKAGES)
    paths = sorted(path for directory in directories for path in directory.rglob("*"))
    return hash_values([p.read_bytes() for p in paths if p.is_file() and p.suffix != ".pyc"])


class Journal:
    def __init__(self, file: BinaryIO) -> None:
        self.attempts: dict[str, Attempt] = {}
        self._file = file
        file.seek(0)
        for line in file:
            # A crash can leave a partial line. That attempt is repeated.
            with suppress(ValueError, msgspec.DecodeError):
                self.attempts |= msgspec.json.decode(line, type=dict[str, Attempt])

    def add_attempt(self, key: str, attempt: Attempt) -> None:
        self.attempts[key] = attempt
        try:
            self._file.write(b"\n" + msgspec.json.encode({key: attempt}))
            self._file.flush()
        except OSError as error:
            raise ServiceError(f"cannot write {self._file.name}: {error.strerror}") from None


@contextmanager
def open_journal(path: Path, fresh: bool) -> Iterator[Journal]:
    """Delete the file if the block succeeds: a finished run is never resumed."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise ServiceError(f"cannot write {path}: {error.strerror}; give another --home") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError("the same bench is running already; wait for it to end") from None
        if fresh:
            file.truncate(0)
        yield Journal(file)
        path.unlink()
