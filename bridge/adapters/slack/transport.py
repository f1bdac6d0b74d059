"""Slack's Web API."""

from collections.abc import Iterator
from contextlib import contextmanager

from slack_sdk.errors import SlackApiError, SlackRequestError
from slack_sdk.web.async_client import AsyncWebClient

from codriver.bridge.adapters.slack.content import build_arguments
from codriver.bridge.adapters.threaded.transport import Destination, Message, RequestRejectedError
from codriver.bridge.room.commands import Attachment

TRANSIENT_ERRORS = ("internal_error", "fatal_error", "service_unavailable", "request_timeout")


class SlackTransport:
    max_text_length = 2900

    def __init__(self, client: AsyncWebClient) -> None:
        self._client = client
        # The timestamp, by the server's clock, of the first message that this connection posted.
        self.first_timestamp: str | None = None

    def measure_text(self, text: str) -> int:
        return len(text.encode(errors="replace"))

    async def post_message(self, destination: Destination, message: Message) -> str:
        with convert_rejections():
            posted = await self._client.chat_postMessage(
                channel=destination.channel_id,
                thread_ts=destination.thread_id,
                mrkdwn=False,
                unfurl_links=False,
                unfurl_media=False,
                **build_arguments(message),
            )
        self.first_timestamp = self.first_timestamp or posted["ts"]
        return str(posted["ts"])

    async def post_ephemeral(self, destination: Destination, user_id: str, text: str) -> None:
        with convert_rejections():
            await self._client.chat_postEphemeral(
                channel=destination.channel_id,
                thread_ts=destination.thread_id,
                user=user_id,
                **build_arguments(Message(text)),
            )

    async def edit_message(
        self, destination: Destination, message_id: str, message: Message
    ) -> None:
        with convert_rejections():
            await self._client.chat_update(
                channel=destination.channel_id, ts=message_id, **build_arguments(message)
            )

    async def upload_file(self, destination: Destination, file: Attachment) -> None:
        with convert_rejections():
            await self._client.files_upload_v2(
                channel=destination.channel_id,
                thread_ts=destination.thread_id,
                filename=file.name,
                content=file.data,
            )

    async def create_thread(self, message_id: str, title: str) -> str:
        # A thread has its parent's timestamp as its id, and exists from the first reply.
        return message_id

    async def open_direct_channel(self, user_id: str) -> str:
        with convert_rejections():
            return str((await self._client.conversations_open(users=user_id))["channel"]["id"])


@contextmanager
def convert_rejections() -> Iterator[None]:
    try:
        yield
    except SlackRequestError:
        raise RequestRejectedError("the upload failed") from None
    except SlackApiError as error:
        # For a body that is not JSON, `response` is aiohttp's own.
        data = getattr(error.response, "data", None)
        code = data.get("error") if isinstance(data, dict) else None
        if not code or code in TRANSIENT_ERRORS or error.response.status_code != 200:
            raise ConnectionError(f"Slack says: {code or 'an invalid response'}") from None
        raise RequestRejectedError(code) from None
