"""A stand-in for Discord's HTTP API v10 and gateway. It is not Discord."""

import itertools
import json
import re
from contextlib import suppress

import discord
from aiohttp import web
from yarl import URL

from tests.support.chat_stand_in import RETRY_AFTER_SECONDS, StandIn, restrict_connections
from tests.support.waiting import wait_until

TOKEN = "stand-in-token"
GUILD_ID, CHANNEL_ID, OTHER_CHANNEL_ID, BOT_ID = (str(10**17 + n) for n in range(4))
TIMESTAMP = "2026-01-01T00:00:00+00:00"
MESSAGE_CONTENT_INTENT, EPHEMERAL_FLAG = 1 << 15, 1 << 6
DISPATCH, HEARTBEAT, IDENTIFY, RESUME, RECONNECT = 0, 1, 2, 6, 7
INVALID_SESSION, HELLO, HEARTBEAT_ACK = 9, 10, 11
MEMBER = {"roles": [], "flags": 0, "joined_at": TIMESTAMP, "deaf": False, "mute": False}


def redirect_sdk(patch, port):
    patch.setattr(discord.http.Route, "BASE", f"http://127.0.0.1:{port}/api/v10")
    gateway = URL(f"ws://127.0.0.1:{port}/gateway")
    patch.setattr(discord.gateway.DiscordWebSocket, "DEFAULT_GATEWAY", gateway)
    return restrict_connections(patch, port)


def build_response(data, status=200, **headers):
    headers["Content-Type"] = "application/json"
    return web.Response(body=json.dumps(data).encode(), status=status, headers=headers)


def build_error(status, code, message):
    return build_response({"code": code, "message": message}, status)


class DiscordStandIn(StandIn):
    bot_id, channel_id = BOT_ID, CHANNEL_ID
    refresh_request = {"op": RECONNECT}
    other_channel = {"channel_id": OTHER_CHANNEL_ID}
    other_bot = {"webhook_id": "7"}

    def __init__(self):
        super().__init__()
        self.has_content_intent = True
        self._ids, self._sequence = itertools.count(2 * 10**17), itertools.count(1)
        # The user of each direct channel, and of each unacknowledged interaction.
        self._thread_ids, self._direct_users, self._interaction_users = set(), {}, {}

    def create_id(self):
        return str(next(self._ids))

    def add_routes(self, router):
        router.add_get("/gateway", self._serve_gateway)
        router.add_route("*", "/api/v10/{path:.*}", self._serve_api)

    async def deliver_message(self, user_id, message, **overrides):
        await self._dispatch_event(
            "MESSAGE_CREATE", self._build_message(message, user_id) | overrides
        )

    async def deliver_press(self, user_id, message, action_id):
        self._interaction_users[interaction_id := self.create_id()] = user_id
        thread_id = message.thread_id
        interaction = {
            "id": interaction_id,
            "application_id": BOT_ID,
            "type": 3,
            "token": "interaction-token",
            "version": 1,
            "attachment_size_limit": 10 * 2**20,
            "guild_id": GUILD_ID,
            "channel": self._build_thread(thread_id) if thread_id else self._build_channel(),
            "member": MEMBER | {"user": self._build_user(user_id)},
            "message": self._build_message(message),
            "data": {"custom_id": action_id, "component_type": 2},
        }
        await self._dispatch_event("INTERACTION_CREATE", interaction)
        await wait_until(lambda: interaction_id not in self._interaction_users, "the callback")

    async def _dispatch_event(self, name, data):
        for socket in self.sockets:
            with suppress(ConnectionError):
                await socket.send_json(
                    {"op": DISPATCH, "t": name, "s": next(self._sequence), "d": data}
                )

    async def _serve_gateway(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"op": HELLO, "d": {"heartbeat_interval": 41250}})
        async for frame in socket:
            payload = frame.json()
            if payload["op"] == HEARTBEAT:
                await socket.send_json({"op": HEARTBEAT_ACK})
            elif payload["op"] == IDENTIFY:
                await self._identify_client(socket, payload["d"])
            # A restart of the stand-in ends the session.
            elif payload["op"] == RESUME and self.sockets:
                self.sockets = [socket]
                await self._dispatch_event("RESUMED", {})
            elif payload["op"] == RESUME:
                await socket.send_json({"op": INVALID_SESSION, "d": False})
        return socket

    async def _identify_client(self, socket, identity):
        self.check_rule(identity["token"] == TOKEN, "Identify needs the token")
        self.check_rule(identity["intents"] & MESSAGE_CONTENT_INTENT, "content needs its intent")
        if not self.has_content_intent:
            await socket.close(code=4014)
            return
        self.sockets = [socket]
        ready = {
            "user": self._build_user(BOT_ID),
            "guilds": [{"id": GUILD_ID, "unavailable": True}],
            "session_id": self.create_id(),
            "resume_gateway_url": f"ws://127.0.0.1:{self.port}/gateway",
        }
        await self._dispatch_event("READY", ready)
        guild = {
            "id": GUILD_ID,
            "unavailable": False,
            "channels": [self._build_channel(), self._build_channel(OTHER_CHANNEL_ID)],
            "threads": [self._build_thread(thread_id) for thread_id in self._thread_ids],
        }
        await self._dispatch_event("GUILD_CREATE", guild)

    async def _serve_api(self, request):
        path = request.match_info["path"].split("/")
        if path[0] != "interactions" and request.headers.get("Authorization") != f"Bot {TOKEN}":
            return build_error(401, 0, "401: Unauthorized")
        file = None
        if request.content_type == "multipart/form-data":
            form = await request.post()
            body, file = json.loads(form["payload_json"]), form["files[0]"]
        else:
            body = await request.json() if request.can_read_body else {}
        if path[0] == "channels" and self.is_throttled(f"{request.method} {request.path}"):
            limit = {"retry_after": RETRY_AFTER_SECONDS, "global": False}
            return build_response(limit, 429, Via="1.1 stand-in")
        match request.method, path:
            case "GET", ["users", "@me"]:
                return build_response(self._build_user(BOT_ID))
            case "GET", ["oauth2", "applications", "@me"] | ["applications", "@me"]:
                return build_response(self._build_application())
            case "GET", ["channels", self.channel_id]:
                return build_response(self._build_channel())
            case "GET", ["channels", _]:
                return build_error(404, 10003, "Unknown Channel")
            case "POST", ["users", "@me", "channels"]:
                user_id = self._direct_users[channel_id := self.create_id()] = str(
                    body["recipient_id"]
                )
                recipients = [self._build_user(user_id)]
                return build_response({"id": channel_id, "type": 1, "recipients": recipients})
            case "POST", ["channels", channel_id, "messages"]:
                return await self._create_message(channel_id, body, file)
            case "PATCH", ["channels", channel_id, "messages", message_id]:
                message = self.get_message(message_id)
                if not message or channel_id != (message.thread_id or CHANNEL_ID):
                    return build_error(404, 10008, "Unknown Message")
                self._apply_content(message, body)
                message.edit_count += 1
                return build_response(self._build_message(message))
            case "POST", ["channels", self.channel_id, "messages", message_id, "threads"]:
                if "thread" in self.denied_operations:
                    return build_error(403, 50013, "Missing Permissions")
                self._thread_ids.add(message_id)
                await self._dispatch_event("THREAD_CREATE", self._build_thread(message_id))
                return build_response(self._build_thread(message_id))
            case "POST", ["interactions", interaction_id, _, "callback"]:
                user_id = self._interaction_users.pop(interaction_id)
                if data := body.get("data"):
                    recipient_id = user_id if data.get("flags", 0) & EPHEMERAL_FLAG else None
                    self._apply_content(self.store_message("", recipient_id=recipient_id), data)
                return build_response({"interaction": {"id": interaction_id, "type": 3}})
        return self.check_rule(False, f"there is no route {request.method} {request.path}")

    async def _create_message(self, channel_id, body, file):
        recipient_id = self._direct_users.get(channel_id)
        thread_id = channel_id if channel_id in self._thread_ids else None
        self.check_rule(recipient_id or thread_id or channel_id == CHANNEL_ID, "unknown channel")
        if ("file" if file else "direct" if recipient_id else "post") in self.denied_operations:
            return build_error(403, 50013, "Missing Permissions")
        message = self.store_message("", thread_id=thread_id, recipient_id=recipient_id)
        if file:
            with file.file:
                message.text, message.file = file.filename, file.file.read()
        else:
            self._apply_content(message, body)
        if not recipient_id:
            await self.deliver_message(BOT_ID, message)
        return build_response(self._build_message(message))

    def _apply_content(self, message, body):
        content = body["content"]
        self.check_rule(0 < len(content) <= 2000, "content has 1 to 2000 characters")
        block = re.fullmatch(r"(<@\d+>\n)?```\n(.*)\n```", content, re.DOTALL)
        self.check_rule(block and "```" not in block[2], "text must stay inside its code block")
        message.text = block[2]
        # Without allowed_mentions, every mention in the content notifies.
        allowed = body.get("allowed_mentions", {"parse": ["everyone", "roles", "users"]})
        message.notified += allowed["parse"] + list(map(str, allowed.get("users", ())))
        if "components" in body:
            buttons = [it for row in body["components"] for it in row["components"]]
            message.buttons = {it["label"]: it["custom_id"] for it in buttons}

    def _build_user(self, user_id):
        user = {"id": user_id, "username": self.user_names[user_id], "bot": user_id == BOT_ID}
        return user | {"discriminator": "0", "avatar": None}

    def _build_application(self):
        texts = dict.fromkeys(("name", "description", "verify_key"), "codriver")
        flags = {"bot_public": False, "bot_require_code_grant": False, "icon": None}
        return {"id": BOT_ID, "owner": self._build_user(BOT_ID)} | texts | flags

    def _build_channel(self, channel_id=CHANNEL_ID):
        return {"id": channel_id, "type": 0, "guild_id": GUILD_ID, "name": "team", "position": 0}

    def _build_thread(self, thread_id):
        metadata = {"archived": False, "auto_archive_duration": 60, "archive_timestamp": TIMESTAMP}
        return self._build_channel(thread_id) | {
            "type": 11,
            "parent_id": CHANNEL_ID,
            "owner_id": BOT_ID,
            "message_count": 0,
            "member_count": 1,
            "thread_metadata": metadata,
        }

    def _build_message(self, message, author_id=BOT_ID):
        mentioned_ids = self.user_names.keys() & re.findall(r"<@(\d+)>", message.text)
        return {
            "id": message.id,
            "type": 0,
            "guild_id": GUILD_ID,
            "channel_id": message.thread_id or CHANNEL_ID,
            "author": self._build_user(author_id),
            "content": message.text,
            "timestamp": TIMESTAMP,
            "mentions": [self._build_user(user_id) for user_id in mentioned_ids],
        }
