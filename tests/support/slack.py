"""A stand-in for Slack's Web API and Socket Mode. It is not Slack."""

import html
import itertools
import json
import re
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from tests.support.chat_stand_in import RETRY_AFTER_SECONDS, StandIn
from tests.support.waiting import wait_until

TOKEN, APP_TOKEN = "xoxb-stand-in", "xapp-stand-in"
CHANNEL_ID, BOT_ID = "C0000TEAM", "U00000BOT"
# The stand-in grants only the scopes, and sends only the events, that the manifest asks for.
MANIFEST = json.loads((Path(__file__).parents[2] / "examples/slack-manifest.json").read_text())
REQUIRED_SCOPES = {
    "chat": "chat:write",
    "files": "files:write",
    "users.info": "users:read",
    "conversations.info": "channels:read",
    "conversations.open": "im:write",
}


class ApiError(Exception):
    pass


def encode_text(text):
    """Format `text` as Slack does: it escapes &, < and >, keeps mentions and wraps links."""
    text = re.sub(r"&lt;(@\w+)&gt;", r"<\1>", html.escape(text, quote=False))
    return re.sub(r"\b\w+\.test\b", r"<http://\g<0>|\g<0>>", text)


class SlackStandIn(StandIn):
    bot_id, channel_id = BOT_ID, CHANNEL_ID
    refresh_request = {"type": "disconnect", "reason": "refresh_requested"}
    other_channel = {"channel": "C000OTHER"}
    other_bot = {"bot_id": "B000OTHER"}

    def __init__(self):
        super().__init__()
        self._ids, self._uploads = itertools.count(1), {}
        # Slack sends these again, on the next connection.
        self._unacknowledged = {}

    def create_id(self):
        return f"1767225600.{next(self._ids):06}"

    def add_routes(self, router):
        router.add_get("/socket", self._serve_socket)
        router.add_post("/upload/{file_id}", self._receive_upload)
        router.add_route("*", "/api/{method}", self._serve_api)

    async def deliver_message(self, user_id, message, **overrides):
        assert "message.channels" in MANIFEST["settings"]["event_subscriptions"]["bot_events"]
        event = {"type": "message", "channel": CHANNEL_ID, "user": user_id}
        event |= {"text": encode_text(message.text)} | self._locate_message(message) | overrides
        await self._send_envelope("events_api", {"type": "event_callback", "event": event})

    async def deliver_press(self, user_id, message, action_id):
        payload = {
            "type": "block_actions",
            "user": {"id": user_id},
            "channel": {"id": CHANNEL_ID},
            "message": self._locate_message(message),
            "actions": [{"type": "button", "action_id": action_id}],
        }
        envelope_id = await self._send_envelope("interactive", payload)
        await wait_until(lambda: envelope_id not in self._unacknowledged, "the acknowledgement")

    def _locate_message(self, message):
        return {"ts": message.id} | ({"thread_ts": message.thread_id} if message.thread_id else {})

    async def _send_envelope(self, kind, payload):
        envelope = {"type": kind, "envelope_id": self.create_id(), "payload": payload}
        self._unacknowledged[envelope["envelope_id"]] = envelope
        for socket in self.sockets:
            with suppress(ConnectionError):
                await socket.send_json(envelope)
        return envelope["envelope_id"]

    async def _serve_socket(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "hello", "num_connections": 1})
        self.sockets = [socket]
        for envelope in list(self._unacknowledged.values()):
            await socket.send_json(envelope | {"retry_attempt": 1})
        async for frame in socket:
            self._unacknowledged.pop(frame.json()["envelope_id"], None)
        return socket

    async def _receive_upload(self, request):
        self._uploads[request.match_info["file_id"]] = await request.read()
        return web.Response(text="OK")

    async def _serve_api(self, request):
        method = request.match_info["method"]
        body = await (request.json() if "json" in request.content_type else request.post())
        if method.startswith("chat.") and self.is_throttled(method):
            headers = {"Retry-After": str(RETRY_AFTER_SECONDS)}
            error = {"ok": False, "error": "ratelimited"}
            return web.json_response(error, status=429, headers=headers)
        try:
            token = APP_TOKEN if method == "apps.connections.open" else TOKEN
            if request.headers.get("Authorization") != f"Bearer {token}":
                raise ApiError("invalid_auth")
            scope = REQUIRED_SCOPES.get(method) or REQUIRED_SCOPES.get(method.split(".")[0])
            self.check_rule(scope in (None, *MANIFEST["oauth_config"]["scopes"]["bot"]), scope)
            result = await self._call_method(method, {**request.query, **body})
        except ApiError as error:
            return web.json_response({"ok": False, "error": str(error)})
        return web.json_response({"ok": True} | result)

    async def _call_method(self, method, arguments):
        match method:
            case "auth.test":
                return {"user_id": BOT_ID}
            case "apps.connections.open":
                return {"url": f"ws://127.0.0.1:{self.port}/socket"}
            case "conversations.info":
                return {"channel": {"is_member": arguments["channel"] == CHANNEL_ID}}
            case "conversations.open":
                self._require_permission("direct")
                return {"channel": {"id": f"D{arguments['users']}"}}
            case "users.info":
                return {"user": {"name": self.user_names[arguments["user"]], "profile": {}}}
            case "chat.postMessage" | "chat.postEphemeral":
                self._require_permission("post")
                message = self._store_at(arguments["channel"], arguments)
                self._apply_content(message, arguments)
                if not message.recipient_id:
                    await self.deliver_message(BOT_ID, message, bot_id="B00000BOT")
                return {"ts": message.id}
            case "chat.update":
                if not (message := self.get_message(arguments["ts"])):
                    raise ApiError("message_not_found")
                self._apply_content(message, arguments)
                message.edit_count += 1
                return {"ts": message.id}
            case "files.getUploadURLExternal":
                self._require_permission("file")
                file_id = f"F{next(self._ids)}"
                return {"file_id": file_id, "upload_url": f"{self.url}/upload/{file_id}"}
            case "files.completeUploadExternal":
                [file] = json.loads(arguments["files"])
                message = self._store_at(arguments["channel_id"], arguments)
                message.text, message.file = file["title"], self._uploads.pop(file["id"])
                return {"files": [file]}
        return self.check_rule(False, f"there is no method {method}")

    def _require_permission(self, operation):
        if operation in self.denied_operations:
            raise ApiError("restricted_action")

    def _store_at(self, channel_id, arguments):
        recipient_id = arguments.get("user") if channel_id == CHANNEL_ID else channel_id[1:]
        thread_id = arguments.get("thread_ts")
        return self.store_message("", thread_id=thread_id, recipient_id=recipient_id)

    def _apply_content(self, message, arguments):
        self.check_rule(0 < len(arguments["text"]) <= 4000, "text has 1 to 4000 characters")
        message.notified += re.findall(r"<[!@]([^>]*)>", arguments["text"])
        if arguments.get("link_names") or arguments.get("parse") != "none":
            message.notified += re.findall(r"@(\w+)", arguments["text"])
        message.text, message.buttons = "", {}
        for element in (it for block in arguments["blocks"] for it in block["elements"]):
            if element["type"] == "button":
                message.buttons[element["text"]["text"]] = element["action_id"]
            for leaf in element.get("elements", ()):
                if leaf["type"] == "text":
                    message.text += leaf["text"]
                else:
                    message.notified.append(leaf.get("user_id", leaf["type"]))
        self.check_rule(len(message.text) <= 3000, "a block has up to 3000 characters")
