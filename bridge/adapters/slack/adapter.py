"""The Slack connector: a Socket Mode connection, whose events and button presses are input."""

import asyncio
import re
from collections import deque
from contextlib import AsyncExitStack
from decimal import Decimal
from typing import Any

import aiohttp
from slack_sdk.http_retry.builtin_async_handlers import AsyncRateLimitErrorRetryHandler
from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.socket_mode.async_client import AsyncBaseSocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest
from slack_sdk.web.async_client import AsyncWebClient

from codriver.bridge.adapters.options import create_tls_context, read_credential
from codriver.bridge.adapters.slack.content import extract_text
from codriver.bridge.adapters.slack.options import Options
from codriver.bridge.adapters.slack.transport import SlackTransport, convert_rejections
from codriver.bridge.adapters.threaded.connector import USER_MENTION, ThreadedConnector
from codriver.bridge.adapters.threaded.transport import RequestRejectedError
from codriver.bridge.room.events import Entry, Member
from codriver.errors import UsageError

USER_MESSAGE_SUBTYPES = (None, "thread_broadcast", "file_share")
MAX_RATE_LIMIT_RETRIES = 10
REQUEST_TIMEOUT, REFRESH_TIMEOUT, POLL_SECONDS = 60, 30, 0.2
MAX_REMEMBERED_MESSAGES = 1000


class Adapter(ThreadedConnector):
    def __init__(self, options: Options) -> None:
        options.validate_id("slack", "channel", "[CG][A-Z0-9]{6,}", "C0123456789")
        options.validate_id("slack", "owner", "[UW][A-Z0-9]{6,}", "U0123456789")
        if not re.fullmatch(r"https?://[^\s/]\S*", options.api_url):
            raise UsageError(f"slack: the api_url is {options.api_url!r}; give an https URL")
        self._api_url, self._token = options.api_url, options.read_token("slack")
        self._app_token = read_credential(
            "slack", "app_token", options.app_token_env, options.app_token_file
        ).strip()
        if not (self._token.startswith("xoxb-") and self._app_token.startswith("xapp-")):
            raise UsageError("slack: the token must start with xoxb-, and the app token with xapp-")
        # Slack sends each event to only one of an app's connections.
        self.exclusive_token = self._app_token
        self._tls = create_tls_context(options.certificate)
        self._user_names: dict[str, str] = {}
        self._seen_timestamps: deque[str] = deque(maxlen=MAX_REMEMBERED_MESSAGES)
        super().__init__("slack", options)

    async def connect(self, stack: AsyncExitStack) -> None:
        session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(REQUEST_TIMEOUT))
        self._client = AsyncWebClient(
            self._token,
            self._api_url,
            ssl=self._tls,
            session=await stack.enter_async_context(session),
            retry_handlers=[AsyncRateLimitErrorRetryHandler(MAX_RATE_LIMIT_RETRIES)],
        )
        bot_id, socket_url = await self._authenticate()
        self._api = SlackTransport(self._client)
        self.start_session(self._api, bot_id)
        self._payloads: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._has_greeted = asyncio.Event()
        # `Connector` reconnects, so that the channel is told about the outage.
        self._socket = SocketModeClient(
            self._app_token, web_client=self._client, auto_reconnect_enabled=False
        )
        stack.push_async_callback(self._socket.close)
        self._socket.wss_uri = socket_url
        self._socket.socket_mode_request_listeners.append(self._acknowledge_request)
        await self._socket.connect()  # type: ignore[no-untyped-call]

    async def listen(self) -> None:
        self.spawn_task(self._read_payloads())
        while True:
            # Every few hours Slack asks for a new socket, which the SDK opens under this lock.
            async with asyncio.timeout(REFRESH_TIMEOUT), self._socket.connect_operation_lock:
                if not await self._socket.is_connected():
                    return
            await asyncio.sleep(POLL_SECONDS)

    async def send(self, text: str, entry: Entry | None = None) -> None:
        await super().send(text, entry)
        self._has_greeted.set()

    async def send_short_response(self, member: Member, text: str) -> None:
        destination = self.reply_destinations.get(member.id, self.channel)
        await self.wait_for_post_limit()
        try:
            await self._api.post_ephemeral(destination, self.get_user_id(member), text)
        except RequestRejectedError as error:
            self.log_status(f"cannot reply to {member.name}: {error}")

    async def _authenticate(self) -> tuple[str, str]:
        """Return the bot's user id and the socket's URL."""
        remedy = "check the bot token"
        try:
            with convert_rejections():
                bot_id = (await self._client.auth_test())["user_id"]
                remedy = "check the channel's id, and type /invite @codriver in it"
                info = await self._client.conversations_info(channel=self.channel.channel_id)
                if not info["channel"].get("is_member"):
                    raise RequestRejectedError("not_in_channel")
                remedy = "check the app token, which needs the scope connections:write"
                opened = await self._client.apps_connections_open(app_token=self._app_token)
        except RequestRejectedError as error:
            raise UsageError(f"Slack says {error}; {remedy}") from None
        return bot_id, opened["url"]

    async def _acknowledge_request(
        self, socket: AsyncBaseSocketModeClient, request: SocketModeRequest
    ) -> None:
        self._payloads.put_nowait(request.payload)
        await socket.send_socket_mode_response({"envelope_id": request.envelope_id})

    async def _read_payloads(self) -> None:
        await self._has_greeted.wait()
        while True:
            match await self._payloads.get():
                case {"type": "event_callback", "event": {"type": "message"} as event}:
                    await self._handle_message(event)
                case {
                    "type": "block_actions",
                    "channel": {"id": self.channel.channel_id},
                    "user": {"id": user_id},
                    "actions": [{"action_id": action_id}],
                    "message": message,
                }:
                    member = self.build_member(user_id, await self._fetch_user_name(user_id))
                    # A thread's parent has its own timestamp as `thread_ts`.
                    thread_id = message.get("thread_ts")
                    thread_id = None if thread_id == message["ts"] else thread_id
                    self.reply_destinations[member.id] = self.channel._replace(thread_id=thread_id)
                    if refusal := await self.press_button(member, action_id):
                        self.queue_response(member, refusal)

    async def _handle_message(self, event: dict[str, Any]) -> None:
        is_from_user = event.get("subtype") in USER_MESSAGE_SUBTYPES and not event.get("bot_id")
        if not is_from_user or event["channel"] != self.channel.channel_id:
            return
        # Slack redelivers unacknowledged events, including those from before this connection.
        timestamp = event["ts"]
        is_backlog = Decimal(timestamp) < Decimal(self._api.first_timestamp or "inf")
        if is_backlog or timestamp in self._seen_timestamps:
            return
        self._seen_timestamps.append(timestamp)
        member = self.build_member(event["user"], await self._fetch_user_name(event["user"]))
        text = event.get("text", "")
        mentioned_ids = USER_MENTION.findall(text) if member.owner else []
        mentions = {user_id: await self._fetch_user_name(user_id) for user_id in mentioned_ids}
        await self.receive_message(member, extract_text(text), event.get("thread_ts"), mentions)

    async def _fetch_user_name(self, user_id: str) -> str:
        if user_id not in self._user_names:
            try:
                with convert_rejections():
                    user = (await self._client.users_info(user=user_id))["user"]
                name = user.get("profile", {}).get("display_name") or user["name"]
            except RequestRejectedError:
                name = "user"
            self._user_names[user_id] = name
        return self._user_names[user_id]
