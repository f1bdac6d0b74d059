"""The events of a room's log. Class and field names are stored, so they must not change."""

from typing import Literal

from msgspec import Struct

from codriver.bridge.harness.events import CallStreamed, Event, ModelStreamed, TaskEvent
from codriver.bridge.harness.findings import Finding
from codriver.bridge.harness.result import Result
from codriver.bridge.views.host_table import HostTable
from codriver.sandbox.protocol import TypedCommand

AiMode = Literal["off", "ask", "auto"]


class Member(Struct, frozen=True):
    # Authenticated by an adapter, and prefixed with its network: "irc:account", "web:3f2a".
    id: str
    # For display only. It carries no permissions.
    name: str
    owner: bool = False
    # False if the network did not authenticate the id. Such a member has no permissions.
    verified: bool = True


class Opened(Event, frozen=True):
    """A server started to serve the room."""

    model: str
    image: str
    system: str
    # The targets that the settings allowed, to distinguish them from the owner's later changes.
    allow: list[str] = []


class SandboxOpened(Event, frozen=True):
    """`codriver COMMAND` started the sandbox. `scope` applies until the next start."""

    by: Member
    command: str
    image: str
    system: str
    scope: list[str]
    model: str = ""


class Joined(Event, frozen=True):
    """A member was first seen, or took a new name."""

    member: Member


class Left(Event, frozen=True):
    """A member was removed, with their permissions and access tokens."""

    member: Member
    by: Member | None = None


class Invited(Event, frozen=True):
    member: Member
    by: Member | None = None


class Said(Event, frozen=True):
    by: Member
    text: str


class Noted(Event, frozen=True):
    """A notice from codriver itself."""

    text: str


class Answered(Event, frozen=True):
    """The model's answer to a question, or its advice on a task that it may not run."""

    to: Member
    text: str
    advice: bool = False


class AiChanged(Event, frozen=True):
    by: Member
    mode: AiMode


class RightsChanged(Event, frozen=True):
    by: Member
    member: Member
    granted: bool


class ScopeChanged(Event, frozen=True):
    """`by` is None when the settings made the change."""

    by: Member | None
    scope: list[str]


class TaskQueued(Event, frozen=True):
    by: Member
    text: str
    checks: list[str] = []
    # `codriver run` executes it, not the room's scheduler.
    external: bool = False
    # Its calls come from the external agent `by`, not from the room's model.
    is_agent: bool = False


class TaskStarted(Event, frozen=True):
    scope: list[str]
    # The byte offset of the task's start in the terminal recording.
    terminal_offset: int = 0
    # The terminal in which its commands run by default.
    terminal: str = "main"


class TaskWaiting(Event, frozen=True):
    """A queued task cannot start yet. `cause` completes "it waits for ..."."""

    cause: str


class TaskContinued(Event, frozen=True):
    """An ended task is queued again, under the same id."""

    by: Member
    text: str = ""
    checks: list[str] = []


class Steered(Event, frozen=True):
    by: Member
    text: str


class QuestionAsked(Event, frozen=True):
    """The model replied `ASK:`, and its task waits for an answer."""

    text: str
    expires: float


class QuestionAnswered(Event, frozen=True):
    by: Member
    text: str


class NoteAdded(Event, frozen=True):
    by: Member
    number: int
    text: str


class NoteRemoved(Event, frozen=True):
    by: Member
    number: int


class ApprovalAsked(Event, frozen=True):
    number: int
    tool: str
    # The full command, or a diff, with control characters escaped.
    preview: str
    expires: float


class ApprovalDecided(Event, frozen=True):
    """`by` is None when the request expired."""

    number: int
    by: Member | None
    approved: bool
    why: str = ""


class StopAsked(Event, frozen=True):
    by: Member


class TaskEnded(Event, frozen=True):
    result: Result


class FileChange(Struct, frozen=True):
    path: str
    kind: Literal["added", "changed", "deleted"]


class Checkpointed(Event, frozen=True):
    """A checkpoint of the files was taken before or after a task."""

    when: Literal["before", "after"]
    mark: str
    # On "after": the task changed no file.
    unchanged: bool = False
    # On "after": the first of the `change_count` files that the task changed.
    changes: list[FileChange] = []
    change_count: int = 0


class FindingAdded(Event, frozen=True):
    by: Member
    finding: Finding


class FindingEdited(Event, frozen=True):
    by: Member
    number: int
    finding: Finding


class FindingDecided(Event, frozen=True):
    by: Member
    number: int
    status: Literal["accepted", "dismissed"]


class HostsRecorded(Event, frozen=True):
    """The nmap files in the workspace changed. Logged so that a report needs no sandbox."""

    table: HostTable


class TerminalOpened(Event, frozen=True):
    terminal: str


class TerminalClosed(Event, frozen=True):
    by: Member
    terminal: str


class CommandEnded(Event, frozen=True):
    """A command that outlasted its call has ended."""

    terminal: str
    command: str
    # None if it was killed.
    exit_code: int | None
    # The end of its output.
    output: str


class DriveStarted(Event, frozen=True):
    by: Member
    terminal: str = "main"


class Ran(Event, frozen=True):
    by: Member
    typed: TypedCommand
    terminal: str = "main"


class InputGiven(Event, frozen=True):
    """A member answered an input prompt. The input is never stored."""

    by: Member
    terminal: str = "main"


class InputEnded(Event, frozen=True):
    """The running command stopped waiting for input, unanswered."""

    terminal: str = "main"


class DriveEnded(Event, frozen=True):
    """`driver` lost terminal control because of `by`, which is None for a restart or an exit."""

    by: Member | None
    # None in format 1.
    driver: Member | None = None
    terminal: str = "main"


class ShellOpened(Event, frozen=True):
    """`codriver sandbox shell` started a shell beside the shared one."""

    by: Member


class ShellClosed(Event, frozen=True):
    by: Member
    exit_code: int | None


class SecretChanged(Event, frozen=True):
    """The value is never stored."""

    by: Member
    name: str
    removed: bool = False


class Redacted(Event, frozen=True):
    """A text was removed from the log and the recordings."""

    by: Member
    event_count: int


class Saved(Event, frozen=True):
    by: Member
    name: str


class RestoreStarted(Event, frozen=True):
    """Logged before any file changes, so that a crash during the restore leaves a record."""

    by: Member | None
    how: str
    # The checkpoint of the files as they are, and the one to restore (None for a reset).
    before: str
    target: str | None


class Restored(Event, frozen=True):
    by: Member | None
    # The operation, such as "undo", "redo", "load NAME" or "reset".
    how: str
    changed: list[str]
    # The checkpoints before and after the restore, so that it can be undone.
    before: str
    after: str


class FileMoved(Event, frozen=True):
    by: Member
    direction: Literal["upload", "download"]
    path: str
    size: int


RoomEvent = (
    TaskEvent
    | Opened
    | SandboxOpened
    | Joined
    | Left
    | Invited
    | Said
    | Noted
    | Answered
    | AiChanged
    | RightsChanged
    | ScopeChanged
    | TaskQueued
    | TaskStarted
    | TaskWaiting
    | TaskContinued
    | Steered
    | QuestionAsked
    | QuestionAnswered
    | NoteAdded
    | NoteRemoved
    | ApprovalAsked
    | ApprovalDecided
    | StopAsked
    | TaskEnded
    | Checkpointed
    | FindingAdded
    | FindingEdited
    | FindingDecided
    | HostsRecorded
    | TerminalOpened
    | TerminalClosed
    | CommandEnded
    | DriveStarted
    | Ran
    | InputGiven
    | InputEnded
    | DriveEnded
    | ShellOpened
    | ShellClosed
    | SecretChanged
    | Redacted
    | Saved
    | RestoreStarted
    | Restored
    | FileMoved
)

TRANSIENT_EVENTS = (ModelStreamed, CallStreamed)


class Entry(Struct, frozen=True):
    # Counts from 1 without gaps. 0 marks an event that is not stored.
    seq: int
    at: float
    # The id of the task that the event belongs to.
    task: int | None
    event: RoomEvent
