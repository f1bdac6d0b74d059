"""A room's state: a pure fold over its log."""

from collections import deque
from dataclasses import dataclass, field

from codriver.bridge.harness.events import CallFinished, InputWanted, TurnStarted
from codriver.bridge.harness.result import Outcome
from codriver.bridge.harness.tools.registry import is_shell_tool
from codriver.bridge.room import events as e
from codriver.bridge.room.undo_history import UndoHistory
from codriver.bridge.views.finding_list import FindingList

MAX_CHAT_HISTORY = 4
MAX_PREVIOUS_RESULTS = 3


@dataclass
class OpenTask:
    number: int
    by: e.Member
    text: str
    checks: list[str]
    turn: int = 0
    budget: int = 0
    # The text of the /continue that queued it again.
    continuation: str = ""
    is_running: bool = False
    is_stopping: bool = False
    # It has run at the same time as another task, so others must name it by its number.
    is_parallel: bool = False
    terminal: str = "main"
    approval: e.ApprovalAsked | None = None
    question: e.QuestionAsked | None = None
    # Set in a status, for a queued task. It completes "it waits for ...".
    waits_for: str = ""

    @property
    def is_paused(self) -> bool:
        return bool(self.approval or self.question)


@dataclass
class TaskRecord:
    """What the room remembers of every task, ended or not."""

    by: e.Member
    text: str
    checks: list[str]
    external: bool
    is_agent: bool = False
    # The seq of its latest start.
    started_seq: int = 0
    # Both describe the last ending.
    outcome: Outcome | None = None
    summary: str = ""
    # The orders, answers, notes and chat lines for its model.
    inbox: list[e.Entry] = field(default_factory=list)


@dataclass
class RoomState:
    seq: int = 0
    members: dict[str, e.Member] = field(default_factory=dict)
    granted: set[str] = field(default_factory=set)
    ai: e.AiMode = "off"
    scope: list[str] = field(default_factory=list)
    opened: e.Opened | None = None
    last_task_id: int = 0
    # The tasks that have not ended, in the order in which they were queued.
    tasks: dict[int, OpenTask] = field(default_factory=dict)
    task_records: dict[int, TaskRecord] = field(default_factory=dict)
    notes: dict[int, e.NoteAdded] = field(default_factory=dict)
    last_note_id: int = 0
    # By member id: the seq of the latest invitation, which replaces the earlier links.
    invitation_seqs: dict[str, int] = field(default_factory=dict)
    last_request_id: int = 0
    # The named terminals that are open, and by terminal, each input prompt and driver.
    terminals: set[str] = field(default_factory=set)
    inputs: dict[str, InputWanted] = field(default_factory=dict)
    drivers: dict[str, e.Member] = field(default_factory=dict)
    chat_history: deque[e.Said] = field(default_factory=lambda: deque(maxlen=MAX_CHAT_HISTORY))
    previous_results: deque[tuple[str, str]] = field(
        default_factory=lambda: deque(maxlen=MAX_PREVIOUS_RESULTS)
    )
    # Includes names from before a restart, which have no value until they are set again.
    secret_names: set[str] = field(default_factory=set)
    # The server redacts removed secrets and `/redact` texts too, until it restarts.
    is_redacting: bool = False
    undo_history: UndoHistory = field(default_factory=UndoHistory)
    findings: FindingList = field(default_factory=FindingList)

    @property
    def queue(self) -> list[OpenTask]:
        return [task for task in self.tasks.values() if not task.is_running]

    @property
    def running_tasks(self) -> dict[int, OpenTask]:
        return {task.number: task for task in self.tasks.values() if task.is_running}

    @property
    def running(self) -> OpenTask | None:
        return next(iter(self.running_tasks.values()), None)

    @property
    def approval(self) -> e.ApprovalAsked | None:
        return next((task.approval for task in self.tasks.values() if task.approval), None)

    @property
    def driver(self) -> e.Member | None:
        return self.drivers.get("main")

    @property
    def input(self) -> InputWanted | None:
        return next(iter(self.inputs.values()), None)

    def apply_entry(self, entry: e.Entry) -> None:
        self.seq = entry.seq
        self.undo_history.apply_entry(entry)
        self.findings.apply_entry(entry)
        # `codriver run` logs here too, but has terminals of its own.
        if not ((record := self.task_records.get(entry.task or 0)) and record.external):
            self._apply_to_terminals(entry.event)
        if entry.task is None:
            self._apply_to_room(entry)
            return
        self._apply_to_record(entry.task, entry)
        if task := self.tasks.get(entry.task):
            self._apply_to_task(task, entry.event)

    def _add_to_inboxes(self, entry: e.Entry) -> None:
        for task_id in self.running_tasks:
            self.task_records[task_id].inbox.append(entry)

    def _apply_to_room(self, entry: e.Entry) -> None:
        match event := entry.event:
            case e.Said(by, text):
                if (by.owner or by.id in self.granted) and not text.startswith(("/", "!")):
                    self.chat_history.append(event)
                    self._add_to_inboxes(entry)
            case e.NoteAdded(_, note_id):
                self.notes[note_id], self.last_note_id = event, note_id
                self._add_to_inboxes(entry)
            case e.NoteRemoved(_, note_id):
                self.notes.pop(note_id, None)
                self._add_to_inboxes(entry)
            case e.Joined(member):
                self.members[member.id] = member
            case e.Invited(member):
                self.members[member.id], self.invitation_seqs[member.id] = member, entry.seq
            case e.Left(member):
                self.members.pop(member.id, None)
                self.granted.discard(member.id)
            case e.RightsChanged(_, member, True):
                self.granted.add(member.id)
            case e.RightsChanged(_, member, False):
                self.granted.discard(member.id)
            case e.AiChanged(_, mode):
                self.ai = mode
            case e.ScopeChanged(_, scope):
                self.scope = scope
            case e.Opened():
                self.opened, self.is_redacting = event, False
            case e.SecretChanged(_, name, True):
                self.secret_names.discard(name)
            case e.SecretChanged(_, name):
                self.secret_names.add(name)
                self.is_redacting = True
            case e.Redacted():
                self.is_redacting = True

    def _apply_to_terminals(self, event: e.RoomEvent) -> None:
        match event:
            case e.Opened():
                self.inputs.clear()
            case e.TerminalOpened(terminal):
                self.terminals.add(terminal)
            case e.TerminalClosed(_, terminal):
                self.terminals.discard(terminal)
                self.inputs.pop(terminal, None)
            case e.DriveStarted(by, terminal):
                self.drivers[terminal] = by
            case e.DriveEnded(terminal=terminal):
                self.drivers.pop(terminal, None)
            case InputWanted(terminal=terminal):
                self.inputs[terminal] = event
            case e.InputGiven(_, terminal) | e.InputEnded(terminal):
                self.inputs.pop(terminal, None)
            case CallFinished(step) if is_shell_tool(step.tool):
                if not (step.running or step.not_run):
                    self.inputs.pop(step.terminal, None)

    def _apply_to_record(self, task_id: int, entry: e.Entry) -> None:
        record = self.task_records.get(task_id)
        match entry.event:
            case e.TaskQueued(by, text, checks, external, is_agent):
                self.last_task_id = task_id
                self.task_records[task_id] = TaskRecord(by, text, checks, external, is_agent)
                if not external:
                    self.tasks[task_id] = OpenTask(task_id, by, text, checks)
            case e.TaskContinued(by, text, checks) if record:
                record.checks = list(dict.fromkeys([*record.checks, *checks]))
                self.tasks[task_id] = OpenTask(
                    task_id, by, record.text, record.checks, continuation=text
                )
            case e.TaskStarted() if record:
                record.started_seq = entry.seq
            case e.Steered() | e.QuestionAnswered() if record:
                record.inbox.append(entry)
            case e.TaskEnded(result) if record:
                record.outcome, record.summary = result.outcome, result.summary

    def _apply_to_task(self, task: OpenTask, event: e.RoomEvent) -> None:
        match event:
            case TurnStarted(turn, budget):
                task.turn, task.budget = turn, budget
            case e.TaskStarted(terminal=terminal):
                task.is_running, task.terminal = True, terminal
                for running in self.running_tasks.values():
                    running.is_parallel |= len(self.running_tasks) > 1
            case e.StopAsked():
                task.is_stopping = True
            case e.ApprovalAsked():
                task.approval, self.last_request_id = event, event.number
            case e.ApprovalDecided():
                task.approval = None
            case e.QuestionAsked():
                task.question = event
            case e.QuestionAnswered() | e.Steered():
                task.question = None
            case e.TaskEnded(result):
                del self.tasks[task.number]
                if task.is_running:
                    self.previous_results.append((task.text, result.summary))
