"""Discord's HTTP API. discord.py obeys the rate limit headers, and retries after a 429."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager

import discord

from codriver.bridge.adapters.threaded.transport import Destination, Message, RequestRejectedError
from codriver.bridge.room.commands import Attachment

MAX_UPLOAD_BYTES = 10 * 1024 * 1024


class DiscordTransport:
    # Of a message's 2000 characters, the rest are for the code fence and a mention.
    max_text_length = 1950

    def __init__(self, client: discord.Client, channel: discord.TextChannel) -> None:
        self._client, self._channel = client, channel

    def measure_text(self, text: str) -> int:
        return len(_escape_fences(text).encode("utf-16-le", "replace")) // 2

    async def post_message(self, destination: Destination, message: Message) -> str:
        user_id = message.mentioned_user_id
        mentions = discord.AllowedMentions.none()
        mentions.users = [discord.Object(user_id)] if user_id else False
        with convert_rejections():
            posted = await self._get_channel(destination).send(
                format_content(message),
                view=_build_view(message),
                allowed_mentions=mentions,
                suppress_embeds=True,
            )
        return str(posted.id)

    async def edit_message(
        self, destination: Destination, message_id: str, message: Message
    ) -> None:
        posted = self._get_channel(destination).get_partial_message(int(message_id))
        with convert_rejections():
            await posted.edit(content=format_content(message), view=_build_view(message))

    async def upload_file(self, destination: Destination, file: Attachment) -> None:
        if len(file.data) > MAX_UPLOAD_BYTES:
            raise RequestRejectedError("it exceeds 10 MiB")
        upload = discord.File(io.BytesIO(file.data), file.name)
        with convert_rejections():
            await self._get_channel(destination).send(file=upload)

    async def create_thread(self, message_id: str, title: str) -> str:
        with convert_rejections():
            starter = self._channel.get_partial_message(int(message_id))
            return str((await starter.create_thread(name=title)).id)

    async def open_direct_channel(self, user_id: str) -> str:
        with convert_rejections():
            return str((await self._client.create_dm(discord.Object(user_id))).id)

    def _get_channel(self, destination: Destination) -> discord.PartialMessageable:
        channel_id = destination.thread_id or destination.channel_id
        return self._client.get_partial_messageable(int(channel_id))


def format_content(message: Message) -> str:
    """In a code block, Discord interprets no Markdown, link or mention."""
    mention = f"<@{message.mentioned_user_id}>\n" if message.mentioned_user_id else ""
    return f"{mention}```\n{_escape_fences(message.text)}\n```"


@contextmanager
def convert_rejections() -> Iterator[None]:
    try:
        yield
    except discord.HTTPException as error:
        if error.status in (401, 429) or error.status >= 500:
            raise
        raise RequestRejectedError(error.text[:200] or f"HTTP {error.status}") from None


def _escape_fences(text: str) -> str:
    return re.sub("`(?=``)", "`\N{ZERO WIDTH SPACE}", text)


def _build_view(message: Message) -> discord.ui.View:
    view = discord.ui.View(timeout=None)
    for label, style, action_id in message.buttons:
        view.add_item(
            discord.ui.Button(label=label, style=discord.ButtonStyle[style], custom_id=action_id)
        )
    # discord.py does not store a stopped view. The adapter dispatches presses by `custom_id`.
    view.stop()
    return view
