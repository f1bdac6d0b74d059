"""Serves MCP on one connection to a room's local socket. Its peer acts for the owner."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, cast

from mcp.server.stdio import stdio_server

from codriver.bridge.adapters.mcp.server import Caller, Context, create_server, get_client_name
from codriver.bridge.room.events import Member
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.room import Room


class TextStream:
    """The part of `anyio.AsyncFile` that the SDK's stdio transport uses."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def __aiter__(self) -> AsyncIterator[str]:
        async for line in self._reader:
            yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        await self._writer.drain()


async def serve_stream(
    room: Room, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    caller: Caller | None = None

    async def identify_caller(context: Context) -> Caller:
        """Grants once for each connection, so that a later revocation holds."""
        nonlocal caller
        if not caller:
            name = get_client_name(context)
            member = room.add_member(Member(f"mcp:{name}", name))
            caller = Caller(room, member, room.open_agent_session(name))
            if not room.is_granted(member):
                await room.set_granted(OWNER, member, True)
        return caller

    if room.state.ai == "off":
        room.set_ai_mode(OWNER, "auto")
    server, stream = create_server(identify_caller), cast(Any, TextStream(reader, writer))
    async with stdio_server(stream, stream) as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())
    if caller:
        await caller.session.end_task()
