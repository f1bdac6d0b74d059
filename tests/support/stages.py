"""Fixtures for the conformance suite: a room on a network, its server and two users."""

import asyncio
import os
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
import pytest
from msgspec.structs import replace

from codriver.bridge.adapters import connector, event_filter
from codriver.bridge.adapters.factory import create_connectors
from codriver.bridge.adapters.web.server import open_web_server
from codriver.bridge.config import Settings
from codriver.bridge.room import limits
from codriver.bridge.room.events import Entry
from codriver.bridge.room.room import Room
from codriver.bridge.views.text import format_entry
from tests.support import hackhouse, irc, matrix, web
from tests.support.process import remove_persistent_sandboxes
from tests.support.scripted import ScriptedModel
from tests.support.servers import ChatUser, reserve_port
from tests.support.waiting import DEFAULT_TIMEOUT, wait_until


class Stage:
    """`owner` owns the room, and `bob` begins with no rights. The room knows him as `bob_name`."""

    command_prefix = "!"
    bob_name = "bob"
    can_whisper = True

    @classmethod
    @asynccontextmanager
    async def open(cls, directory, image):
        self = cls()
        async with AsyncExitStack() as self.stack:
            patch = self.stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(limits, "MESSAGE_BURST", 1000)
            patch.setattr(connector, "MIN_RETRY_SECONDS", 0.05)
            patch.setattr(connector, "MAX_RETRY_SECONDS", 0.5)
            # CPU load must not cause progress to be dropped.
            patch.setattr(event_filter, "MAX_PROGRESS_AGE_SECONDS", DEFAULT_TIMEOUT)
            self.directory, self.model = directory, self.stack.enter_context(ScriptedModel())
            self.settings = Settings(
                home=directory / "home",
                image=image,
                model="scripted",
                model_url=self.model.url,
                port=reserve_port(),
            )
            self.stack.callback(remove_persistent_sandboxes, self.settings.home)
            self.room = await self.stack.enter_async_context(Room.open(self.settings, "main"))
            await self.start_network()
            yield self

    async def add_user(self, user):
        await user.connect()
        self.stack.push_async_callback(user.close)
        return user

    async def reconnect_users(self):
        for user in (self.owner, self.bob):
            await user.close()
        await asyncio.gather(self.owner.connect(), self.bob.connect())

    async def reconnect(self):
        await self.stop_server()
        await self.start_server()

    async def send_grant(self, by, whom):
        await by.send_message(f"{self.command_prefix}grant {whom}")


class ChatStage(Stage):
    """Subclasses define `create_server`, `build_table`, `connect_user`, `connect_impostor`."""

    async def start_network(self):
        await self.stack.enter_async_context(open_web_server([self.room], self.settings))
        self.server = self.create_server()
        self.stack.push_async_callback(self.server.stop)
        await self.server.start()
        (self.directory / "password").write_text(f"{irc.PASSWORD}\n")
        await self.connect_users()
        self.start_bot()
        self.stack.push_async_callback(self.stop_bot)
        await self.wait_for_bot()

    async def connect_users(self):
        self.owner, self.bob = await asyncio.gather(
            self.connect_user("alice"), self.connect_user("bob")
        )

    async def wait_for_bot(self):
        await self.owner.wait_for_message("codriver is here")

    def build_credential_table(self):
        return {"password_file": str(self.directory / "password")}

    def create_connector(self, **changes):
        table = self.build_credential_table() | self.build_table() | changes
        return create_connectors(replace(self.settings, adapter_tables={self.network: (table,)}))[0]

    def start_bot(self, **changes):
        self.adapter = self.create_connector(**changes)
        self.bot = asyncio.create_task(self.adapter.run(self.room))

    async def stop_bot(self):
        self.bot.cancel()
        await asyncio.wait([self.bot])

    async def restart_bot(self):
        greetings = self.owner.count("codriver is here")
        await self.stop_bot()
        self.start_bot()
        await self.owner.wait_for_message("codriver is here", greetings + 1)

    async def stop_server(self):
        await self.server.stop()

    async def start_server(self):
        greetings = self.owner.count("codriver is back")
        await self.server.start()
        await self.reconnect_users()
        await self.owner.wait_for_message("codriver is back", greetings + 1)


class IrcStage(ChatStage):
    """The server's flood limits are lifted, and so is the bot's rate limit."""

    network = "irc"
    channel = "#team"

    def create_server(self):
        accounts = ["alice", "bob", "carol", "mallory", "codriver"]
        return irc.IrcServer(self.directory, accounts, burst=1000, lines_per_second=1000)

    def build_table(self):
        return {
            "server": f"127.0.0.1:{self.server.tls_port}",
            "certificate": str(self.server.cert),
            "channel": self.channel,
            "owner": "Alice",
            "lines_per_second": 500,
        }

    async def connect_user(self, name, nick=None):
        # The owner's nick is not their account, so that someone else can take that.
        return await self.add_user(irc.IrcUser(self.server, self.channel, nick or f"{name}_", name))

    async def connect_impostor(self):
        return await self.connect_user("mallory", nick="alice")


class StrictIrcStage(IrcStage):
    """The bot's default rate limit, on a server that disconnects flooding clients."""

    def create_server(self):
        return irc.IrcServer(self.directory, ["alice", "bob", "codriver"])

    def build_table(self):
        return {
            key: value for key, value in super().build_table().items() if key != "lines_per_second"
        }


class MatrixStage(ChatStage):
    network = "matrix"
    bob_name = "@bob:test"
    bot_id = "@codriver:test"

    def create_server(self):
        return matrix.Synapse(self.directory)

    def build_table(self):
        return {"homeserver": self.server.url, "user": self.bot_id, "owner": "@alice:test"}

    async def connect_users(self):
        await self.server.register("codriver")
        self.owner = await self.add_user(matrix.MatrixUser(self.server, "alice", "Alice"))
        await self.owner.create_room(encrypted=True)
        self.bob = await self.connect_user("bob")

    async def wait_for_bot(self):
        await self.owner.client.room_invite(self.owner.room_id, self.bot_id)
        await super().wait_for_bot()
        for user in (self.owner, self.bob):
            await user.wait_for_member(self.bot_id)

    async def connect_user(self, name, display_name=None):
        user = await self.add_user(matrix.MatrixUser(self.server, name, display_name))
        await user.join_room(self.owner.room_id)
        return user

    async def connect_impostor(self):
        user = await self.connect_user("mallory", "Alice")
        await user.wait_for_member(self.bot_id)
        return user

    async def reconnect_users(self):
        """Matrix clients reconnect automatically."""

    async def reconnect(self):
        """Synapse is slow to start."""
        await self.restart_bot()


class StrictMatrixStage(MatrixStage):
    def create_server(self):
        return matrix.Synapse(self.directory, strict=True)


class HackHouseStage(ChatStage):
    """On the stand-in, unless TEST_HACKHOUSE_COMMAND starts the real server."""

    network = "hackhouse"
    can_whisper = False

    def create_server(self):
        if command := os.environ.get("TEST_HACKHOUSE_COMMAND"):
            return hackhouse.RealServer(self.directory, command)
        return hackhouse.FakeServer(self.directory)

    def build_table(self):
        address = f"127.0.0.1:{self.server.port}"
        return {"server": address, "owner": "alice", "certificate": str(self.server.cert)}

    async def connect_user(self, name, init_name=None):
        return await self.add_user(hackhouse.HackHouseUser(self.server, name, init_name))

    async def connect_impostor(self):
        return await self.connect_user("alice", init_name="mallory")

    async def stop_bot(self):
        await super().stop_bot()
        await wait_until(
            lambda: self.owner.reading.done() or "ai" not in self.owner.users, "leaving"
        )

    async def send_grant(self, by, whom):
        await by.send_message(f"/grant {whom}")


class WebUser(ChatUser):
    def __init__(self, link):
        self.link, self.private, self._earlier, self._from, self.client = link, [], [], 0, None

    async def connect(self):
        if self.client:
            self._earlier += self.client.entries
        after = max((entry["seq"] for entry in self._earlier), default=None)
        self._stack = AsyncExitStack()
        self.client = await self._stack.enter_async_context(
            web.connect_member(self.link, after=after)
        )

    @property
    def public(self):
        entries = (self._earlier + self.client.entries)[self._from :]
        return [format_entry(msgspec.convert(entry, Entry)) or "" for entry in entries]

    def clear_messages(self):
        self._from = len(self._earlier + self.client.entries)
        self.private.clear()

    async def send_message(self, text):
        self.private.append((await self.client.send_message(text))["text"])

    async def close(self):
        await self._stack.aclose()


class WebStage(Stage):
    command_prefix = "/"

    async def start_network(self):
        self.serving = await self.stack.enter_async_context(AsyncExitStack())
        await self.serving.enter_async_context(open_web_server([self.room], self.settings))
        self.owner = await self.add_user(WebUser(web.issue_owner_link(self.room)))
        self.bob = await self.connect_user("bob")

    async def connect_user(self, name):
        return await self.add_user(WebUser(await self.owner.client.invite_member(name)))

    async def connect_impostor(self):
        return await self.connect_user("\N{CYRILLIC SMALL LETTER O}wner")

    async def stop_server(self):
        await self.serving.aclose()

    async def start_server(self):
        await self.serving.enter_async_context(open_web_server([self.room], self.settings))
        await self.reconnect_users()
