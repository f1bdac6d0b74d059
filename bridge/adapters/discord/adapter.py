"""The Discord connector: a gateway connection, whose messages and button presses are input."""

import asyncio
import logging
from contextlib import AsyncExitStack

import aiohttp
import discord

from codriver.bridge.adapters.discord.options import Options
from codriver.bridge.adapters.discord.transport import DiscordTransport, format_content
from codriver.bridge.adapters.options import create_tls_context
from codriver.bridge.adapters.threaded.connector import ThreadedConnector
from codriver.bridge.adapters.threaded.transport import Message
from codriver.bridge.concurrency import run_until_first_completes
from codriver.errors import UsageError

# discord.py warns that its voice libraries are missing.
logging.getLogger("discord").setLevel(logging.ERROR)

INTENTS = discord.Intents(guilds=True, guild_messages=True, message_content=True)
# A close code of the gateway.
DISALLOWED_INTENTS = 4014
USER_MESSAGE_TYPES = (discord.MessageType.default, discord.MessageType.reply)
PERMISSIONS = discord.Permissions(
    view_channel=True,
    send_messages=True,
    attach_files=True,
    read_message_history=True,
    create_public_threads=True,
    send_messages_in_threads=True,
)


class Adapter(ThreadedConnector):
    def __init__(self, options: Options) -> None:
        for key in ("channel", "owner"):
            options.validate_id("discord", key, "[0-9]{15,20}", "1029384756102938475")
        self._token = options.read_token("discord")
        self._tls = create_tls_context(options.certificate)
        super().__init__("discord", options)

    async def connect(self, stack: AsyncExitStack) -> None:
        client = discord.Client(
            intents=INTENTS,
            allowed_mentions=discord.AllowedMentions.none(),
            max_messages=None,
            connector=aiohttp.TCPConnector(ssl=self._tls),
        )
        await stack.enter_async_context(client)
        try:
            await client.login(self._token)
        except discord.LoginFailure:
            raise UsageError(
                "Discord rejected the token; copy it from the app's Bot page"
            ) from None
        assert client.user
        channel = await self._fetch_channel(client)
        self.start_session(DiscordTransport(client, channel), str(client.user.id))
        self._messages: asyncio.Queue[discord.Message] = asyncio.Queue()
        client.event(self.on_message)
        client.event(self.on_interaction)
        ready = asyncio.ensure_future(client.wait_for("connect"))
        self._gateway = asyncio.create_task(self._run_gateway(client))
        stack.callback(ready.cancel)
        stack.callback(self._gateway.cancel)
        await asyncio.wait([ready, self._gateway], return_when=asyncio.FIRST_COMPLETED)
        if self._gateway.done():
            await self._gateway

    async def listen(self) -> None:
        self.spawn_task(self._read_messages())
        await self._gateway

    async def on_message(self, message: discord.Message) -> None:
        is_from_user = not (message.author.bot or message.webhook_id)
        if is_from_user and message.type in USER_MESSAGE_TYPES and self._is_served(message.channel):
            self._messages.put_nowait(message)

    async def on_interaction(self, interaction: discord.Interaction) -> None:
        is_press = interaction.type is discord.InteractionType.component
        # The same bot may serve other channels, through other connections.
        if not (is_press and interaction.data and self._is_served(interaction.channel)):
            return
        member = self.build_member(str(interaction.user.id), interaction.user.name)
        refusal = await self.press_button(member, str(interaction.data.get("custom_id")))
        try:
            if refusal:
                content = format_content(Message(refusal.text))
                await interaction.response.send_message(content, ephemeral=True)
            else:
                await interaction.response.defer()
        except (discord.HTTPException, aiohttp.ClientError) as error:
            self.log_status(f"cannot acknowledge a button press: {error}")

    async def _fetch_channel(self, client: discord.Client) -> discord.TextChannel:
        try:
            channel = await client.fetch_channel(int(self.channel.channel_id))
        except (discord.Forbidden, discord.NotFound) as error:
            url = discord.utils.oauth_url(
                client.application_id or 0, permissions=PERMISSIONS, scopes=["bot"]
            )
            raise UsageError(
                f"the bot cannot see the channel ({error.text}); check its id, or invite it: {url}"
            ) from None
        if not isinstance(channel, discord.TextChannel):
            raise UsageError("the channel is not a text channel of a server")
        return channel

    async def _run_gateway(self, client: discord.Client) -> None:
        async def wait_for_invalid_session() -> None:
            await client.wait_for("connect")
            await client.wait_for("disconnect", check=lambda: not client.ws.session_id)

        try:
            # discord.py resumes a session without loss. If that fails, `Connector` reconnects.
            await run_until_first_completes(
                wait_for_invalid_session(), client.connect(reconnect=False)
            )
        except discord.ConnectionClosed as error:
            if error.code == DISALLOWED_INTENTS:
                raise UsageError("enable Message Content Intent on the app's Bot page") from None
            raise
        raise ConnectionError("the server closed the connection")

    async def _read_messages(self) -> None:
        while True:
            message = await self._messages.get()
            channel_id = str(message.channel.id)
            await self.receive_message(
                self.build_member(str(message.author.id), message.author.name),
                message.content,
                None if channel_id == self.channel.channel_id else channel_id,
                {str(user.id): user.name for user in message.mentions},
            )

    def _is_served(self, channel: object) -> bool:
        """Whether `channel` is the configured channel, or one of its threads."""
        key = "parent_id" if isinstance(channel, discord.Thread) else "id"
        return str(getattr(channel, key, None)) == self.channel.channel_id
