"""The JSON messages of the web API. Binary WebSocket frames carry screen output and keys."""

from typing import Annotated

from msgspec import Meta, Struct

from codriver.bridge.harness.events import Event
from codriver.bridge.room.commands import ChatCommand
from codriver.bridge.room.events import Entry, Member, TaskQueued
from codriver.bridge.room.status import RoomStatus
from codriver.bridge.views.event_view import EventView, build_event_view

# Fits the longest chat message with every character escaped.
MAX_FRAME_BYTES = 128 * 1024
BAD_FRAME = 4400
LINK_REFUSED = 4401


class ChatMessage(Struct):
    text: str


class MaskedValue(Struct):
    """The answer to the `CommandResponse.prompt` with this `id`."""

    id: str
    value: str


class ViewedEntry(Entry, frozen=True):
    view: EventView | None = None

    @classmethod
    def from_entry(cls, entry: Entry) -> "ViewedEntry":
        view = build_event_view(entry.event, entry.task)
        return cls(entry.seq, entry.at, entry.task, entry.event, view)


class HistoryPage(Struct):
    entries: list[ViewedEntry]
    # The request of each task that appears in `entries` or has not ended.
    tasks: dict[int, TaskQueued]


class Progress(Struct):
    # The room is idle until a member acts.
    settled: bool
    seq: int


class Hello(Event, frozen=True):
    token: str
    # The seq of the client's last entry. If None, `Welcome` contains the latest page.
    after: Annotated[int, Meta(ge=0)] | None = None


class Watch(Event, frozen=True):
    """Restarts the screen stream, or stops it if `on` is False.

    Binary frames and `Resize` then apply to `terminal`. If it is None, the screen is `main`'s,
    and they apply to the terminal that the member drives.
    """

    on: bool = True
    terminal: str | None = None


class Keys(Event, frozen=True):
    """Keys for a terminal that the client may not be watching."""

    terminal: str
    text: str


class Resize(Event, frozen=True):
    rows: int
    cols: int


class Ping(Event, frozen=True):
    """Requests a `Pong`. A browser cannot observe the WebSocket protocol's own pings."""


class Pong(Event, frozen=True):
    pass


class Welcome(Event, frozen=True):
    member: Member
    commands: list[ChatCommand]
    status: RoomStatus
    page: HistoryPage | None
    approval_view: EventView | None = None
    approval_views: dict[int, EventView] = {}
    # The latest output of each task's running call.
    outputs: dict[int, str] = {}


class Happened(Event, frozen=True):
    entry: ViewedEntry


class Changed(Event, frozen=True):
    status: RoomStatus
    approval_view: EventView | None = None
    approval_views: dict[int, EventView] = {}


class Refusal(Event, frozen=True):
    text: str


ClientFrame = Watch | Keys | Resize | Ping
ServerFrame = Welcome | Happened | Changed | Refusal | Pong
