"""Serves each room on the web, and on its chat network if it has one."""

from contextlib import AsyncExitStack

from codriver.bridge.adapters.factory import create_connectors
from codriver.bridge.adapters.mcp.local_socket import open_local_socket
from codriver.bridge.adapters.terminal.notices import print_scope
from codriver.bridge.adapters.web.server import open_web_server
from codriver.bridge.concurrency import run_until_first_completes
from codriver.bridge.config import Settings
from codriver.bridge.room.room import Room


async def serve_rooms(settings: Settings) -> None:
    connectors = create_connectors(settings)
    names = [connector.room_name for connector in connectors] or [settings.room]
    async with AsyncExitStack() as stack:
        rooms = {name: await stack.enter_async_context(Room.open(settings, name)) for name in names}
        await stack.enter_async_context(open_web_server(list(rooms.values()), settings))
        for room in rooms.values():
            await stack.enter_async_context(open_local_socket(room))
            status = room.get_status()
            print(f"Room {room.name}: model {status.model}, sandbox {status.system}")
            print(f"Owner's link (keep it to yourself): {room.issue_owner_link()}", flush=True)
            print_scope(status.scope, status.notes)
        print("Ctrl-C stops the server and keeps each sandbox's files.", flush=True)
        await run_until_first_completes(
            *(room.wait_for_failure() for room in rooms.values()),
            *(connector.run(rooms[connector.room_name]) for connector in connectors),
        )
