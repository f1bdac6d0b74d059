"""A sandbox's directory on the host. The process that holds its lock owns the sandbox."""

import os
import re
import shutil
from contextlib import ExitStack, suppress

from codriver.errors import UsageError
from codriver.filesystem import lock_file
from codriver.sandbox.protocol import SandboxError, SandboxSpec


class StateDirectory:
    def __init__(self, spec: SandboxSpec, ephemeral_id: str | None = None) -> None:
        if spec.name is not None and not re.fullmatch(r"\w[\w.-]{0,63}", spec.name, re.ASCII):
            raise UsageError(
                f"{spec.name!r} cannot name a sandbox; use up to 64 letters, digits and `_.-`"
            )
        parent = spec.home / ("sandboxes" if spec.name else "throwaways")
        self.path = parent / (spec.name or ephemeral_id or os.urandom(6).hex())
        self._lock = ExitStack()
        self._saved_cwd = ""

    def acquire_lock(self) -> ExitStack:
        """Holds the lock until `release_lock`, or until the returned context exits."""
        try:
            for directory in (self.path.parent.parent, self.path.parent, self.path):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.path / "cwd").touch(0o600)
            self._lock.enter_context(lock_file(self.path / "lock", wait=False))
        except BlockingIOError:
            raise UsageError(
                f"the sandbox {self.path.name} is open in another codriver;"
                " close that one, or choose another name"
            ) from None
        except OSError as error:
            raise SandboxError(f"cannot use {self.path}: {error.strerror}; check --home") from None
        return self._lock

    def release_lock(self) -> None:
        self._lock.close()

    def is_locked(self) -> bool:
        try:
            with lock_file(self.path / "lock", wait=False, shared=True):
                return False
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)

    def load_cwd(self) -> str:
        self._saved_cwd = (self.path / "cwd").read_text("utf-8")
        return self._saved_cwd

    def save_cwd(self, cwd: str) -> None:
        if cwd != self._saved_cwd:
            self._saved_cwd = cwd
            with suppress(OSError):
                (self.path / "cwd").write_text(cwd, "utf-8")

    def remove_directory(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
