"""The API calls that `ThreadedConnector` needs from a network."""

from typing import NamedTuple, Protocol

from codriver.bridge.adapters.threaded.controls import Button
from codriver.bridge.room.commands import Attachment


class RequestRejectedError(Exception):
    """The server is reachable and rejected the request, so reconnecting would not help."""


class Destination(NamedTuple):
    channel_id: str
    thread_id: str | None = None


class Message(NamedTuple):
    text: str
    buttons: tuple[Button, ...] = ()
    # The only user whom the message may notify.
    mentioned_user_id: str | None = None


class Transport(Protocol):
    """`Message.text` is displayed literally. Each call may raise `RequestRejectedError`."""

    max_text_length: int

    def measure_text(self, text: str) -> int:
        """Return how much of `max_text_length` the text uses."""

    async def post_message(self, destination: Destination, message: Message) -> str:
        """Return the message's id."""

    async def edit_message(
        self, destination: Destination, message_id: str, message: Message
    ) -> None: ...

    async def upload_file(self, destination: Destination, file: Attachment) -> None: ...

    async def create_thread(self, message_id: str, title: str) -> str:
        """Return the id of a thread under the channel's message `message_id`."""

    async def open_direct_channel(self, user_id: str) -> str: ...
