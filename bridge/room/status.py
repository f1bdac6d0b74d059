"""A snapshot of a room's state, for /status and the HTTP API."""

from typing import Literal

from msgspec import Struct

from codriver.bridge.harness.events import InputWanted
from codriver.bridge.room.events import AiMode, ApprovalAsked, Member, NoteAdded, QuestionAsked
from codriver.bridge.room.state import OpenTask


class MemberStatus(Struct, frozen=True):
    id: str
    name: str
    owner: bool
    # True for the owner too: they may give tasks and type.
    granted: bool
    present: bool


class TerminalStatus(Struct, frozen=True, kw_only=True):
    name: str
    # What the AI runs there, and whether that waits for input.
    command: str | None
    waiting: bool
    driver: Member | None
    input: InputWanted | None
    rows: int
    cols: int


class RoomStatus(Struct, frozen=True, kw_only=True):
    room: str
    model: str
    image: str
    system: str
    ai: AiMode
    scope: list[str]
    notes: list[str]
    members: list[MemberStatus]
    queue: list[OpenTask]
    # The first of `running_tasks`, and the first of `approvals`.
    running: OpenTask | None
    approval: ApprovalAsked | None
    driver: Member | None
    input: InputWanted | None
    can_undo: bool
    undo_action: Literal["undo", "redo"]
    rows: int
    cols: int
    # `main` comes first.
    terminals: list[TerminalStatus] = []
    running_tasks: list[OpenTask] = []
    approvals: list[ApprovalAsked] = []
    questions: list[QuestionAsked] = []
    secret_names: list[str] = []
    # From /note. `notes` describes the scope.
    room_notes: list[NoteAdded] = []
    # The members whose `/ai QUESTION` the model is answering.
    answering: list[Member] = []
