"""`codriver serve`, `chat`, `join`, `mcp`, `run` and `trust`. Each imports only its own adapter."""

import argparse
import os
import sys
from collections.abc import Coroutine
from typing import Any

from codriver.bridge.config import Settings, trust_local_file
from codriver.sandbox.output import printable


async def handle_serve(settings: Settings, args: argparse.Namespace) -> int:
    from codriver.bridge.adapters.serve import serve_rooms

    await serve_rooms(settings)
    return 0


async def handle_chat(settings: Settings, args: argparse.Namespace) -> int:
    from codriver.bridge.adapters.terminal.chat import run_chat

    await run_chat(settings)
    return 0


async def handle_join(settings: Settings, args: argparse.Namespace) -> int:
    from codriver.bridge.adapters.terminal.join import join_room

    await join_room(args.link or os.environ.get("CODRIVER_LINK", ""))
    return 0


async def handle_mcp(settings: Settings, args: argparse.Namespace) -> int:
    from codriver.bridge.adapters.mcp.stdio import serve_stdio

    await serve_stdio(settings)
    return 0


def handle_run(settings: Settings, args: argparse.Namespace) -> Coroutine[Any, Any, int]:
    from codriver.bridge.adapters.terminal.headless import Job, run_headless

    # Read before the event loop starts, because its signal handlers cannot interrupt a read.
    text: str | bytes = " ".join(args.task)
    if sys.stdin and (text == "-" or not (args.task or args.is_continuation or sys.stdin.isatty())):
        text = sys.stdin.buffer.read()
    job = Job(
        text,
        args.check,
        args.sandbox,
        args.copy_in,
        args.copy_out,
        args.format,
        args.is_continuation,
    )
    return run_headless(settings, job)


def handle_trust(settings: None, args: argparse.Namespace) -> int:
    file = trust_local_file()
    print(printable(f"Trusted {file.path}, until it or its scope file changes. It sets:"))
    for key, value in file.values.items():
        print(printable(f"  {key} = {value}"))
    return 0
