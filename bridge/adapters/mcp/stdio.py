"""`codriver mcp`: relays stdio to a room's socket, and serves the room if no process does."""

import asyncio
import os
import socket
import sys
import threading
import time
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from codriver.bridge.adapters.mcp.local_socket import (
    connect_to_room,
    import_transport,
    open_local_socket,
)
from codriver.bridge.adapters.web.server import open_web_server
from codriver.bridge.concurrency import run_until_first_completes
from codriver.bridge.config import Settings
from codriver.bridge.room.room import HomeLockedError, Room, get_room_directory
from codriver.errors import ServiceError

CHUNK_BYTES = 1 << 16
# Another process may hold the home's lock while it starts or stops the room.
ATTACH_TIMEOUT_SECONDS = 15
ATTACH_INTERVAL_SECONDS = 0.1


async def serve_stdio(settings: Settings) -> None:
    await import_transport("stream")
    directory = get_room_directory(settings.home, settings.room)
    deadline = time.monotonic() + ATTACH_TIMEOUT_SECONDS
    async with AsyncExitStack() as stack:
        rooms = []
        while not (connection := connect_to_room(directory)):
            try:
                rooms.append(await _serve_room(settings, stack))
            except HomeLockedError:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(ATTACH_INTERVAL_SECONDS)
        await run_until_first_completes(
            _relay_stdio(connection), *(room.wait_for_failure() for room in rooms)
        )


async def _serve_room(settings: Settings, stack: AsyncExitStack) -> Room:
    room = await stack.enter_async_context(Room.open(settings, settings.room, needs_model=False))
    if "port" not in settings.explicit_keys:
        settings = replace(settings, port=0)
    await stack.enter_async_context(open_web_server([room], settings))
    await stack.enter_async_context(open_local_socket(room))
    print(f"Owner's link (keep it to yourself): {room.issue_owner_link()}", file=sys.stderr)
    return room


async def _relay_stdio(connection: socket.socket) -> None:
    """Uses daemon threads, because stdio may be a file, and a blocked read cannot be cancelled."""
    loop, output_ended, input_ended = asyncio.get_running_loop(), asyncio.Event(), threading.Event()

    def copy_input() -> None:
        with suppress(OSError):
            while data := os.read(sys.stdin.fileno(), CHUNK_BYTES):
                connection.sendall(data)
            input_ended.set()
            connection.shutdown(socket.SHUT_WR)

    def copy_output() -> None:
        with suppress(OSError), open(sys.stdout.fileno(), "wb", closefd=False) as output:
            while data := connection.recv(CHUNK_BYTES):
                output.write(data)
                output.flush()
        # After a signal, the loop may have closed.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(output_ended.set)

    for target in (copy_input, copy_output):
        threading.Thread(target=target, daemon=True).start()
    await output_ended.wait()
    if not input_ended.is_set():
        raise ServiceError("the room closed the MCP connection; see the output of its server")
