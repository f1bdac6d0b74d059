"""`codriver sandbox`: the persistent sandboxes of a home."""

import argparse
import asyncio
import posixpath
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from codriver.bridge.adapters.terminal.notices import print_notice, print_start_notices
from codriver.bridge.adapters.terminal.sandbox_shell import run_shell
from codriver.bridge.config import Settings
from codriver.bridge.harness.events import Blocked
from codriver.bridge.room.cli_recorder import CliRecorder
from codriver.bridge.room.events import Noted
from codriver.errors import UsageError
from codriver.sandbox.backends.protocol import PersistentSandboxInfo, SandboxBackend
from codriver.sandbox.backends.registry import (
    create_backend,
    list_persistent_sandboxes,
    remove_persistent_sandbox,
)
from codriver.sandbox.copying import copy_in, copy_out
from codriver.sandbox.output import printable
from codriver.sandbox.protocol import WORKSPACE
from codriver.sandbox.session import AsyncSandbox, reset_persistent_sandbox


async def list_sandboxes(settings: Settings, args: argparse.Namespace) -> int:
    rows = [
        (sandbox.name, "in use" if sandbox.in_use else "idle", sandbox.image)
        for sandbox in await list_persistent_sandboxes(settings.build_sandbox_spec())
    ]
    if not rows:
        print("No persistent sandboxes. A room or `run --sandbox NAME` creates one.")
        return 0
    width = max(len("NAME"), *(len(name) for name, _, _ in rows))
    for name, state, image in [("NAME", "STATE", "IMAGE"), *rows]:
        print(f"{name:{width}}  {state:6}  {image}")
    return 0


async def open_shell(settings: Settings, args: argparse.Namespace) -> int:
    async with _attach_sandbox(settings, args.name, "sandbox shell") as (backend, recorder):
        return await run_shell(backend, recorder)


async def copy_files(settings: Settings, args: argparse.Namespace) -> int:
    source, target = (
        re.fullmatch(r"(\w[\w.-]*):(.*)", it, re.S) for it in (args.source, args.target)
    )
    if source and not target:
        if args.target.endswith("/") and not Path(args.target).is_dir():
            raise UsageError(f"there is no directory {args.target} to copy into")
        async with _attach_sandbox(settings, source[1], "sandbox cp") as (backend, recorder):
            copied = await copy_out(backend, source[2], Path(args.target))
            recorder.record_copy("download", posixpath.join(WORKSPACE, source[2]), copied.path)
            print(copied)
    elif target and not source:
        async with _attach_sandbox(settings, target[1], "sandbox cp") as (backend, recorder):
            path = await copy_in(backend, Path(args.source), target[2])
            recorder.record_copy("upload", path, Path(args.source))
            print(printable(f"copied to {target[1]}:{path}"))
    else:
        raise UsageError(
            "give one side as NAME:PATH, such as `codriver sandbox cp room-main:scan.txt .`; "
            "put ./ before a host path that has a colon"
        )
    return 0


def remove_sandbox(settings: Settings, args: argparse.Namespace) -> int:

    warning = f"This deletes {args.name} permanently, with all its files and snapshots."
    if not _confirm_data_loss(settings, args, warning):
        return 1
    asyncio.run(remove_persistent_sandbox(settings.build_sandbox_spec(args.name)))
    print(f"Removed {args.name}.")
    return 0


def reset_sandbox(settings: Settings, args: argparse.Namespace) -> int:

    warning = f"This recreates the container of {args.name}; files outside /workspace are lost."
    if not _confirm_data_loss(settings, args, warning):
        return 1
    asyncio.run(reset_persistent_sandbox(settings.build_sandbox_spec(args.name)))
    print(f"Reset {args.name}.")
    return 0


def _confirm_data_loss(settings: Settings, args: argparse.Namespace, warning: str) -> bool:
    if asyncio.run(_find_sandbox(settings, args.name)).in_use:
        raise UsageError(f"the sandbox {args.name} is open in another codriver; close that first")
    if args.yes:
        return True
    if not sys.stdin.isatty():
        raise UsageError(f"{warning} Copy out what you need, then repeat with --yes.")
    print(f"{warning} Go ahead? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    print("Nothing was removed.")
    return False


async def _find_sandbox(settings: Settings, name: str) -> PersistentSandboxInfo:
    listed = await list_persistent_sandboxes(settings.build_sandbox_spec())
    sandboxes = {sandbox.name: sandbox for sandbox in listed}
    if name not in sandboxes:
        names = ", ".join(sandboxes) or "none"
        raise UsageError(f"there is no sandbox {name!r} in {settings.home} (existing: {names})")
    return sandboxes[name]


@asynccontextmanager
async def _attach_sandbox(
    settings: Settings, name: str, command: str
) -> AsyncIterator[tuple[SandboxBackend, CliRecorder]]:
    """Logs an event before it yields, so that nothing runs if the log cannot be written."""
    spec = settings.build_sandbox_spec(name)
    in_use = (await _find_sandbox(settings, name)).in_use
    with CliRecorder.open(spec) as recorder:
        if recorder.has_secrets():
            print_notice("the room has secrets, so commands, paths and output are not recorded")
        if in_use:
            recorder.record_event(Noted(f"`codriver {command}` attached to the running sandbox."))
            yield create_backend(spec), recorder
            return
        async with AsyncSandbox(recorder.add_room_exclusions(spec)) as sandbox:
            print_start_notices(sandbox)
            recorder.record_sandbox(sandbox, command)
            yield sandbox.backend, recorder
            if targets := await sandbox.network.collect_blocked_targets():
                recorder.record_event(Blocked(targets))
