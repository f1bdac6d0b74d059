"""A script of messages on standard input, for `codriver chat` and `codriver join` alike."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import TextIO

from codriver.bridge.adapters.terminal.console import Console
from codriver.bridge.adapters.terminal.prompt import requests_masked_value
from codriver.bridge.harness.task import CHECK_LINE
from codriver.bridge.room import limits
from codriver.bridge.room.commands import CommandResponse, get_command_name, parse_command
from codriver.bridge.room.status import RoomStatus
from codriver.errors import UsageError

# These wait for the script's earlier tasks. Never /approve: that would approve a call unseen.
COMMANDS_AFTER_TASKS = ("undo", "sbx", "report", "diff", "continue", "answer")
# How long a task is held for its `check:` lines, which a script may write one by one.
CHECK_SECONDS = 0.2


async def run_script(
    send_message: Callable[[str], Awaitable[CommandResponse]],
    wait_until_idle: Callable[[], Awaitable[None]],
    get_status: Callable[[], Awaitable[RoomStatus]],
    console: Console,
) -> None:
    """Returns when the input has ended, and nothing more will happen without a person.

    Raises UsageError, after the earlier tasks have ended, at a line that a pipe cannot send.
    """
    # Not sys.stdin itself, which Python cannot close at exit while a thread reads it.
    script = open(sys.stdin.fileno(), encoding="utf-8-sig", errors="replace", closefd=False)  # noqa: SIM115
    async for message in read_messages(script):
        name = get_command_name(message)
        if refusal := _get_refusal(message):
            await wait_until_idle()
            raise UsageError(f"{refusal} The rest of the input was not sent.")
        if name == "drive":
            console.print_error("/drive needs a terminal, and this is a pipe.")
            continue
        if name in COMMANDS_AFTER_TASKS:
            await wait_until_idle()
        response = await send_message(message)
        if response.busy:
            await asyncio.gather(wait_until_idle(), asyncio.sleep(1 / limits.MESSAGES_PER_SECOND))
            response = await send_message(message)
        console.print_response(response)
    await wait_until_idle()
    status = await get_status()
    if (status.approval or status.questions) and status.queue:
        command = "/approve" if status.approval else "/answer"
        console.print_error(f"The queued tasks will not run: {command} or /stop comes first.")


def _get_refusal(message: str) -> str | None:
    if requests_masked_value(message):
        return (
            f"/{get_command_name(message)} needs a masked field: "
            "use the page or a terminal, not a pipe."
        )
    if CHECK_LINE.match(message):
        return (
            f"{message.strip()[:80]!r} did not run: a check must follow its task's line within "
            f"{CHECK_SECONDS} seconds, or be on that line: /ai !TASK -- check: COMMAND."
        )
    return None


def _is_task(message: str) -> bool:
    name, rest = parse_command(message) or ("", "")
    if name == "grant":
        words = rest.lower().split()
        return words[:1] == ["ai"] and words[1:] not in ([], ["ask"])
    return bool(rest) if name == "continue" else name == "ai" and rest.startswith("!")


async def read_messages(script: TextIO) -> AsyncIterator[str]:
    """A line is a message, and `check:` lines belong to the task before them."""
    # A file's next line always arrives, however slow the disk is.
    timeout = None if script.seekable() else CHECK_SECONDS
    next_line = _start_reading_line(script)
    while message := await next_line:
        next_line = _start_reading_line(script)
        while _is_task(message):
            await asyncio.wait([next_line], timeout=timeout)
            line = next_line.result() if next_line.done() else ""
            if not (line.isspace() or CHECK_LINE.match(line)):
                break
            message += line
            next_line = _start_reading_line(script)
        if message.strip():
            yield message


def _start_reading_line(script: TextIO) -> asyncio.Future[str]:
    """A thread reads any kind of input, and a daemon thread does not block the exit."""
    line: Future[str] = Future()
    line.set_running_or_notify_cancel()

    def read_line() -> None:
        try:
            line.set_result(script.readline())
        except OSError:
            # Such as the unreadable input that nohup gives.
            line.set_result("")

    threading.Thread(target=read_line, daemon=True).start()
    return asyncio.wrap_future(line)
