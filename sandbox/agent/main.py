"""Serves the host's requests until it disconnects, then terminates every process.

As pid 1 the agent cannot be killed from inside the container, and it reaps orphaned processes.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
import re
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from codriver.sandbox.agent import files, isolated, processes, secrets
from codriver.sandbox.agent.disk_monitor import DiskMonitor
from codriver.sandbox.agent.freezer import Freezer
from codriver.sandbox.agent.output_spool import redact_output_files
from codriver.sandbox.agent.shell import Shell
from codriver.sandbox.agent.shell_registry import ShellRegistry
from codriver.sandbox.rpc.server import Handler, IncomingRequest, RpcServer

_PR_SET_DUMPABLE, _PR_SET_NAME = 4, 15


def create_server(registry: ShellRegistry, freezer: Freezer) -> RpcServer:
    get_cwd = registry.get_main_cwd
    handlers: dict[str, Handler] = {
        "start": partial(_initialize_sandbox, registry),
        "secrets": partial(_set_secrets, registry),
        "open": registry.open_shell,
        "run": registry.create_handler(Shell.run_command),
        "input": registry.create_handler(Shell.send_input),
        "drive": registry.create_handler(Shell.run_interactively),
        "kill_jobs": registry.kill_jobs,
        "resolve": lambda _, path: files.resolve_path(get_cwd(), path),
        "read": lambda request, *arguments: files.read_file(request, get_cwd(), *arguments),
        "write": lambda request, path: files.write_file(request, get_cwd(), path),
        "exec": isolated.run_command,
        "pipe": isolated.stream_process,
        "freeze": freezer.freeze_processes,
        "guard_disk": DiskMonitor(registry.get_busy_shells).monitor_free_space,
    }
    return RpcServer(handlers, {"keys": registry.write_keys, "resize": registry.resize_window})


async def _initialize_sandbox(registry: ShellRegistry, request: IncomingRequest) -> str:
    """`request.data` is hooks.bash. Returns the name of the operating system."""
    registry.hooks = request.data
    with suppress(OSError):
        hosts = Path("/etc/hosts")
        if not hosts.exists() or b"localhost" not in hosts.read_bytes():
            with hosts.open("a") as file:
                file.write(f"127.0.0.1 localhost {os.uname().nodename}\n::1 localhost\n")
    with suppress(OSError):
        release = Path("/etc/os-release").read_text(errors="replace")
        if name := re.search(r'^PRETTY_NAME="?([^"\n]*)', release, re.MULTILINE):
            return name[1]
    return "Linux"


async def _set_secrets(registry: ShellRegistry, _: IncomingRequest, values: dict[str, str]) -> None:
    secrets.set_values(values)
    # After a restart this request precedes `start`.
    if registry.hooks:
        for shell in registry.shells.values():
            shell.export_secrets()
        redact_output_files()


async def run_agent() -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, processes.reap_children)
    freezer = Freezer()
    await create_server(ShellRegistry(freezer), freezer).serve_requests()
    await freezer.resume_processes()
    # Servers get up to 0.5 s to save their state.
    processes.send_signals(-1, signal.SIGHUP, signal.SIGTERM)
    for _ in range(100):
        if len(processes.read_process_table()) == 1:
            break
        await asyncio.sleep(0.005)
    os._exit(0)


def main() -> None:
    if os.getpid() != 1:
        sys.exit(f"the agent must run as pid 1 of a container, not as pid {os.getpid()}")
    libc = ctypes.CDLL(None)
    # Denies the sandbox's root access to the agent's memory and descriptors.
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    libc.prctl(_PR_SET_NAME, b"codriver-init", 0, 0, 0)
    # Pid 1 receives only the signals that it has a handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(run_agent())
