"""Check results, progress output and subprocesses for the installation steps."""

import asyncio
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from msgspec import Struct

from codriver.errors import ServiceError
from codriver.sandbox.output import printable

LOG_PROGRESS_SECONDS = 15


class CheckResult(Struct, frozen=True):
    text: str
    ok: bool = False
    # The action that setup would take. Empty if the user must act; `text` then says how.
    plan: str = ""
    details: tuple[str, ...] = ()


class ProgressDisplay:
    """Prints permanent messages, and one status line that all running jobs share."""

    def __init__(self) -> None:
        self._jobs: dict[str, str] = {}
        self._next_log_time = time.monotonic() + LOG_PROGRESS_SECONDS

    def print_message(self, text: str) -> None:
        self._draw_status_line("")
        print(printable(text), flush=True)

    def update_job(self, job: str, text: str) -> None:
        self._jobs[job] = f"{job}: {' '.join(printable(text).split())}"
        width = (shutil.get_terminal_size().columns - 1) // len(self._jobs) - 2
        line = "".join(f"  {state[:width]:{width}}" for state in self._jobs.values())
        self._draw_status_line(line)
        if not sys.stdout.isatty() and time.monotonic() > self._next_log_time:
            self._next_log_time = time.monotonic() + LOG_PROGRESS_SECONDS
            print(line.rstrip(), flush=True)

    def finish_job(self, job: str) -> None:
        self._jobs.pop(job, None)
        self._draw_status_line("")

    def _draw_status_line(self, line: str) -> None:
        if sys.stdout.isatty():
            print(f"\r\x1b[K{line}", end="", flush=True)


progress = ProgressDisplay()


async def run_command(
    job: str,
    argv: Sequence[str],
    env: Mapping[str, str] | None = None,
    stdout: IO[bytes] | None = None,
) -> None:
    """Show the latest output line as progress. On failure, raise with the last lines."""
    try:
        process = await asyncio.create_subprocess_exec(
            *argv,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE if stdout else subprocess.STDOUT,
            # A new process group, so that cancellation also terminates its children.
            process_group=None if argv[0] == "sudo" else 0,
        )
    except OSError as error:
        raise ServiceError(f"cannot run {argv[0]}: {error.strerror}") from None
    output = process.stdout or process.stderr
    assert output
    tail: deque[str] = deque(maxlen=6)
    try:
        while chunk := await output.read(1 << 16):
            tail.extend(filter(str.strip, re.split("[\r\n]", chunk.decode(errors="replace"))))
            progress.update_job(job, tail[-1] if tail else "")
        status = await process.wait()
    finally:
        progress.finish_job(job)
        if process.returncode is None:
            with suppress(OSError):
                (os.kill if argv[0] == "sudo" else os.killpg)(process.pid, signal.SIGTERM)
            await process.communicate()
    if status:
        details = "".join(f"\n    {printable(_truncate_line(line))}" for line in tail)
        raise ServiceError(f"{argv[0]} exited with status {status}:{details}")


def _truncate_line(line: str) -> str:
    return line if len(line) < 300 else f"{line[:60]} ... {line[-220:]}"


async def run_as_root(job: str, argv: Sequence[str]) -> None:
    if os.geteuid() != 0:
        progress.print_message(f"Running: sudo {shlex.join(argv)}")
        # This blocks on purpose: no progress line may overwrite the password prompt.
        if not shutil.which("sudo") or subprocess.run(["sudo", "true"]).returncode:
            raise ServiceError(f"this needs root; have an administrator run: {shlex.join(argv)}")
        argv = ["sudo", *argv]
    await run_command(job, argv)


def require_free_space(directory: Path, gigabytes: float) -> None:
    free = shutil.disk_usage(directory).free / 1e9
    if free < gigabytes:
        raise ServiceError(f"{directory} has {free:.1f} GB free; {gigabytes:.1f} GB are required")
