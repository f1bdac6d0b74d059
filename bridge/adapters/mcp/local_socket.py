"""The Unix socket through which `codriver mcp` reaches a room. Only the home's user can open it."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, chdir, closing
from importlib import import_module
from pathlib import Path
from types import ModuleType

from codriver.bridge.room.room import Room
from codriver.extras import require_extra

logger = logging.getLogger(__name__)

# Used relative to the room's directory, because a socket's path is limited to about 100 bytes.
SOCKET_NAME = "mcp.sock"
MAX_MESSAGE_BYTES = 16 << 20


async def import_transport(name: str) -> ModuleType:
    """The SDK is optional, and so slow to import that it would stall the room."""
    with require_extra("mcp"):
        return await asyncio.to_thread(import_module, f"{__package__}.{name}")


def connect_to_room(directory: Path) -> socket.socket | None:
    """Returns None if no process serves the room that is stored in `directory`."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with chdir(directory):
            connection.connect(SOCKET_NAME)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


@asynccontextmanager
async def open_local_socket(room: Room) -> AsyncIterator[None]:
    async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            try:
                await (await import_transport("stream")).serve_stream(room, reader, writer)
            except Exception as error:
                logger.error("codriver: an MCP connection failed: %r", error)

    path, listener = room.directory / SOCKET_NAME, socket.socket(socket.AF_UNIX)
    # This process holds the home's lock, so an existing socket is stale.
    path.unlink(missing_ok=True)
    with chdir(room.directory):
        listener.bind(SOCKET_NAME)
    path.chmod(0o600)
    server = await asyncio.start_unix_server(
        lambda reader, writer: room.background.spawn_task(serve_connection(reader, writer)),
        sock=listener,
        limit=MAX_MESSAGE_BYTES,
    )
    try:
        yield
    finally:
        server.close()
        path.unlink(missing_ok=True)
