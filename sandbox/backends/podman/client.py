"""Runs the podman command, with a runtime and resource limits that work on this kernel."""

import asyncio
import contextlib
import json
import os
import resource
import shutil
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.streams import StderrTail

NOT_INSTALLED_MESSAGE = (
    "podman is not installed; run `codriver setup`, or install it with your package manager"
)
NO_IMAGE = "run `codriver setup` to build it, or name another with --image"
NO_SERVICE = "start `podman system service` there, or correct --podman-url"
REMEDIATIONS = {
    "image not known": NO_IMAGE,
    "invalid reference format": NO_IMAGE,
    "repository name must be lowercase": NO_IMAGE,
    "cannot connect to podman": NO_SERVICE,
    "unable to connect to podman": NO_SERVICE,
    "no space left": "free some disk space",
    "memory.max": "rootless podman needs a systemd user session to set limits; log in to one",
    "invalid value for memory": "give a size such as 4g",
}


class Podman:
    def __init__(self, url: str | None = None) -> None:
        self.url = url
        # Outside Linux, podman is always a client of the service in its virtual machine.
        self.is_remote = bool(url) or sys.platform != "linux"
        # Makes Ctrl-P Ctrl-Q plain data. A remote podman requires detach keys, so it gets a
        # sequence that is unlikely to occur in data.
        keys = ",".join(f"ctrl-{key}" for key in "^_]qzxwvkjy^_]") if self.is_remote else ""
        self.detach_keys_option = f"--detach-keys={keys}"

    def build_argv(self, verb: str, *args: str) -> list[str]:
        global_options = ["--url", self.url] if self.url else _build_runtime_options()
        ulimits = self._build_ulimit_options() if verb in ("run", "build") else []
        return ["podman", *global_options, verb, *ulimits, *args]

    def attach(self, verb: str, *args: str, cwd: Path | None = None) -> "AttachStream":
        """A ByteStream over `podman run` or `podman start -a`."""
        options = ("--interactive", "--sig-proxy=false", self.detach_keys_option)
        return AttachStream(verb, self.build_argv(verb, *options, *args), cwd)

    async def run_command(self, *args: str) -> bytes:
        try:
            # A new session, so that a Ctrl-C in the host's terminal cannot interrupt a cleanup.
            process = await asyncio.create_subprocess_exec(
                *self.build_argv(*args),
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=PIPE,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise SandboxError(NOT_INSTALLED_MESSAGE) from None
        try:
            stdout, stderr = await process.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
            raise
        if process.returncode:
            raise build_podman_error(args[0], stderr)
        return stdout

    async def list_containers(self, *filters: str) -> list[dict[str, Any]]:
        options = (f"--filter={expression}" for expression in filters)
        return json.loads(await self.run_command("ps", "--all", "--format=json", *options)) or []

    async def inspect_object(self, object_type: str, name: str) -> Any:
        return json.loads(await self.run_command(object_type, "inspect", "--", name))[0]

    def _build_ulimit_options(self) -> list[str]:
        """podman's defaults can exceed this process's hard limits."""
        limits = {"nofile": 4096, "nproc": 4096} if self.is_remote else _get_host_ulimits()
        return [f"--ulimit={name}={limit}:{limit}" for name, limit in limits.items()]


class AttachStream(asyncio.SubprocessProtocol):
    def __init__(self, verb: str, argv: list[str], cwd: Path | None) -> None:
        self._verb, self._argv, self._cwd = verb, argv, cwd
        self._stderr = StderrTail()

    @property
    def exit_code(self) -> int | None:
        return self._process.get_returncode()

    async def open(self, on_data: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self._on_data, self._on_close = on_data, on_close
        try:
            self._process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *self._argv, start_new_session=True, cwd=self._cwd
            )
        except FileNotFoundError:
            raise SandboxError(NOT_INSTALLED_MESSAGE) from None
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def close(self) -> None:
        self._process.close()

    def build_error(self) -> SandboxError:
        return build_podman_error(self._verb, self._stderr.data)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        (self._stderr.append if fd == 2 else self._on_data)(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()


def build_podman_error(verb: str, stderr: bytes) -> SandboxError:
    """Builds a SandboxError from the last line of podman's `stderr` and a remediation."""
    text = stderr.decode(errors="replace").strip()
    cause = text.rpartition("\n")[2].removeprefix("Error: ")[-500:] or "no reason given"
    matches = (advice for symptom, advice in REMEDIATIONS.items() if symptom in text.lower())
    remediation = next(matches, "`codriver doctor` checks the installation")
    return SandboxError(f"podman {verb} failed: {cause}; {remediation}")


def _build_runtime_options() -> list[str]:
    # crun refuses a kernel that mounts both versions of cgroups.
    is_hybrid = os.path.isdir("/sys/fs/cgroup/unified")
    return ["--runtime", "runc"] if is_hybrid and shutil.which("runc") else []


def _get_host_ulimits() -> dict[str, int]:
    kinds = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    hard_limits = {name: resource.getrlimit(kind)[1] for name, kind in kinds.items()}
    # podman may lower its own process limit to 32768, and cannot raise it again.
    return {name: limit if 0 < limit < 32768 else 32768 for name, limit in hard_limits.items()}
