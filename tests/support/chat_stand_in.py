"""What the Discord and Slack stand-ins share: a message store, rate limits and users' views."""

import os
import time
from collections import defaultdict
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from tests.support.servers import ChatUser, reserve_port
from tests.support.waiting import wait_until

RETRY_AFTER_SECONDS = 1


def restrict_connections(patch, port):
    """Allow aiohttp, which both SDKs use, only 127.0.0.1:`port`. Return the refused URLs."""
    refused_urls, connect = [], aiohttp.BaseConnector.connect

    async def connect_to_stand_in(connector, request, *args, **kwargs):
        if request.proxy or (request.url.host, request.url.port) != ("127.0.0.1", port):
            refused_urls.append(request.url)
            raise AssertionError(f"{request.url} is not the stand-in")
        return await connect(connector, request, *args, **kwargs)

    patch.setattr(aiohttp.BaseConnector, "connect", connect_to_stand_in)
    for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
        patch.delenv(variable)
    return refused_urls


@dataclass(eq=False)
class StoredMessage:
    id: str
    text: str
    thread_id: str | None = None
    # Set for a direct or ephemeral message.
    recipient_id: str | None = None
    # From label to action id.
    buttons: dict = field(default_factory=dict)
    notified: list = field(default_factory=list)
    file: bytes | None = None
    edit_count: int = 0


class StandIn:
    """Subclasses define `add_routes`, `create_id`, `deliver_message` and `deliver_press`."""

    def __init__(self):
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.messages, self.user_names, self.sockets = [], {self.bot_id: "codriver"}, []
        # Requests that break the protocol's documented rules.
        self.violations = []
        # Of "post", "thread", "file" and "direct": what the bot lacks the permission for.
        self.denied_operations = set()
        # How many of the next message requests get a 429.
        self.pending_throttle_count = 0
        self._retry_at = defaultdict(float)
        self._runner = None

    async def start(self):
        app = web.Application(client_max_size=20 * 2**20)
        self.add_routes(app.router)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def stop(self):
        if runner := self._runner:
            self._runner = None
            await runner.cleanup()
            self.sockets.clear()

    async def refresh_socket(self):
        """Ask the bot to replace its socket, as both networks do routinely."""
        [socket] = self.sockets
        await socket.send_json(self.refresh_request)
        await wait_until(lambda: self.sockets != [socket], "a new socket")

    def store_message(self, text, **fields):
        self.messages.append(message := StoredMessage(self.create_id(), text, **fields))
        return message

    def get_message(self, message_id):
        return next((it for it in self.messages if it.id == message_id), None)

    def check_rule(self, is_obeyed, rule):
        if not is_obeyed:
            self.violations.append(rule)
            raise web.HTTPBadRequest(text=rule)

    def is_throttled(self, route):
        now = time.monotonic()
        self.check_rule(now >= self._retry_at[route], f"{route} was retried before Retry-After")
        if not self.pending_throttle_count:
            return False
        self.pending_throttle_count -= 1
        self._retry_at[route] = now + RETRY_AFTER_SECONDS
        return True


class StandInUser(ChatUser):
    """Reads the stand-in's store. `public` includes the channel's threads."""

    def __init__(self, server, user_id, name):
        self.server, self.id, self._hidden = server, user_id, set()
        server.user_names[user_id] = name

    @property
    def messages(self):
        visible = (it for it in self.server.messages if it.recipient_id in (None, self.id))
        return [it for it in visible if it.id not in self._hidden]

    @property
    def public(self):
        return [it.text for it in self.messages if not it.recipient_id]

    @property
    def private(self):
        return [it.text for it in self.messages if it.recipient_id]

    def clear_messages(self):
        self._hidden = {it.id for it in self.server.messages}

    async def find_message(self, text):
        return await wait_until(
            lambda: next((it for it in self.messages if text in it.text), None),
            lambda: f"{text!r} in {self.messages}",
        )

    async def send_message(self, text, thread_id=None, **overrides):
        message = self.server.store_message(text, thread_id=thread_id)
        await self.server.deliver_message(self.id, message, **overrides)
        return message

    async def press_button(self, message, action_id):
        """Returns when the bot has acknowledged the press."""
        await self.server.deliver_press(self.id, message, action_id)

    async def close(self):
        pass
