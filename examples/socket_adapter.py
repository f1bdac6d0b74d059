"""A room on a Unix socket, for the people who have an account on this Linux machine.

python examples/socket_adapter.py room.sock
nc -U room.sock
"""

import asyncio
import logging
import os
import socket
import struct
import sys
from contextlib import suppress

from codriver.bridge import config
from codriver.bridge.adapters.connector import Connector
from codriver.bridge.room.events import Member
from codriver.bridge.room.room import Room
from codriver.sandbox.output import printable


class SocketAdapter(Connector):
    def __init__(self, path, room_name):
        super().__init__("unix", f"socket {path}", room_name)
        self.path = path
        self.members = {}

    async def connect(self, stack):
        server = await asyncio.start_unix_server(self.handle_client, self.path)
        stack.callback(server.close)

    async def listen(self):
        # The server calls `handle_client` for each connection, and never disconnects.
        await asyncio.Future()

    async def send(self, text, entry=None):
        for writer in self.members:
            writer.write(f"{text}\n".encode())

    async def whisper(self, member, reply):
        file = printable(reply.file.data.decode()) if reply.file else ""
        for writer, reader in self.members.items():
            if reader == member:
                writer.write(f"{reply.text}\n{file}".encode())

    async def handle_client(self, reader, writer):
        # The kernel authenticates the user id, so no input can change it.
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, uid, _ = struct.unpack("3I", peer)
        member = self.members[writer] = Member(f"unix:{uid}", f"uid{uid}", owner=uid == os.getuid())
        self.audience.set()
        try:
            async for line in reader:
                await self.hear(member, line.decode(errors="replace"))
        finally:
            del self.members[writer]
            writer.close()
            if not self.members:
                self.audience.clear()


async def main(path):
    settings = config.load()
    async with Room.open(settings, settings.room) as room:
        await SocketAdapter(path, room.name).run(room)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("codriver").setLevel(logging.INFO)
    with suppress(KeyboardInterrupt):
        asyncio.run(main(sys.argv[1]))
