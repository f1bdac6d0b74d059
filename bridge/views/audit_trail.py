"""Groups a room's log for the audit report: by task, with the scope of each command."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from codriver.bridge.harness import events as h
from codriver.bridge.harness.result import Result
from codriver.bridge.room import events as e
from codriver.bridge.views.event_view import AI, SYSTEM, EventView, build_event_view

NETWORK_EVENTS = (h.CallStarted, e.Ran, h.Blocked, e.ScopeChanged)


@dataclass
class TimelineItem:
    at: float
    # Its `actor` and `subject` are display strings.
    view: EventView
    # The 1-based index in `AuditTrail.scopes`, for events that involve the network.
    scope_number: int | None = None
    is_executed_command: bool = False


@dataclass
class ScopePeriod:
    targets: list[str]
    by: str
    at: float


@dataclass
class TaskTimeline:
    number: int
    by: str
    text: str
    at: float
    scope_number: int | None = None
    result: Result | None = None
    verdict: EventView | None = None
    running_call: TimelineItem | None = None
    timeline: list[TimelineItem] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        return self.result.outcome if self.result else "unfinished"


class AuditTrail:
    def __init__(self, entries: Iterable[e.Entry]) -> None:
        self.first_at: float | None = None
        self.last_at = 0.0
        # Dicts serve as ordered sets. An environment is (model, image, system).
        self.environments: dict[tuple[str, str, str], None] = {}
        self.blocked_targets: dict[str, None] = {}
        self.members: dict[str, e.Member] = {}
        self.scopes: list[ScopePeriod] = []
        self.tasks: dict[int, TaskTimeline] = {}
        self.permission_timeline: list[TimelineItem] = []
        self.room_timeline: list[TimelineItem] = []
        self._room_scope: list[str] = []
        # By task id: the member whose own agent makes that task's calls.
        self._agents: dict[int | None, e.Member] = {}
        self._member_ids_by_name = {AI.casefold(): "", SYSTEM: ""}
        for entry in entries:
            self._update_summary(entry)
            self._add_item(entry)

    def count_commands(self) -> int:
        timelines = [self.room_timeline, *(task.timeline for task in self.tasks.values())]
        return sum(item.is_executed_command for timeline in timelines for item in timeline)

    def _update_summary(self, entry: e.Entry) -> None:
        if self.first_at is None:
            self.first_at = entry.at
            self.scopes.append(ScopePeriod([], SYSTEM, entry.at))
        self.last_at = entry.at
        match entry.event:
            case e.TaskQueued(by, text) if entry.task:
                name = self._resolve_name(by)
                self.tasks[entry.task] = TaskTimeline(entry.task, name, text, entry.at)
                if entry.event.is_agent:
                    self._agents[entry.task] = by
            case e.TaskStarted() if entry.task in self.tasks:
                self.tasks[entry.task].scope_number = len(self.scopes)
            case e.Opened(model, image, system):
                self.environments[model, image, system] = None
                self._enter_scope(self._room_scope, SYSTEM)
            case e.SandboxOpened(by, _, image, system, targets, model):
                self.environments[model or "none", image, system] = None
                self._enter_scope(targets, self._resolve_name(by))
            case e.ScopeChanged(by, targets):
                self._room_scope = targets
                self.scopes.append(ScopePeriod(targets, self._resolve_name(by or SYSTEM), entry.at))
            case h.Blocked(targets):
                self.blocked_targets.update(dict.fromkeys(targets))

    def _add_item(self, entry: e.Entry) -> None:
        view = build_event_view(entry.event, entry.task)
        if view is None or view.category == "progress":
            return
        if view.actor == AI and entry.task in self._agents:
            view = replace(view, actor=self._agents[entry.task])
        actor, subject = self._resolve_name(view.actor), self._resolve_name(view.subject)
        item = TimelineItem(entry.at, replace(view, actor=actor, subject=subject))
        if isinstance(entry.event, NETWORK_EVENTS) and view.body_format != "code":
            item.scope_number = len(self.scopes)
            item.is_executed_command = view.body_format == "command"
        if entry.task in self.tasks:
            self._add_task_item(self.tasks[entry.task], entry.event, item)
        elif view.category == "permission":
            self.permission_timeline.append(item)
        else:
            self.room_timeline.append(item)

    def _add_task_item(self, task: TaskTimeline, event: e.RoomEvent, item: TimelineItem) -> None:
        match event, task.running_call:
            case h.CallStarted(), _:
                item.view = replace(item.view, status="no result recorded", is_failure=True)
                task.running_call = item
            case h.CallFinished(step), TimelineItem() as started:
                started.view, task.running_call = item.view, None
                # Log format 1 has a CallStarted even for a call that did not run.
                if step.not_run:
                    started.scope_number, started.is_executed_command = None, False
                elif started.scope_number not in (None, len(self.scopes)):
                    suffix = f" (scope {len(self.scopes)} began before it ended)"
                    started.view = replace(item.view, suffix=suffix)
                return
            case e.TaskEnded(result), _:
                task.result, task.verdict = result, item.view
                item.view = EventView(item.view.actor, item.view.action)
        task.timeline.append(item)

    def _enter_scope(self, targets: list[str], by: str) -> None:
        if targets != self.scopes[-1].targets:
            self.scopes.append(ScopePeriod(targets, by, self.last_at))

    def _resolve_name(self, value: e.Member | str | list[str]) -> str:
        """Return `value` as text. A name that another member used first gets the member's id."""
        if not isinstance(value, e.Member):
            return value if isinstance(value, str) else ", ".join(value)
        first_id = self._member_ids_by_name.setdefault(value.name.casefold(), value.id)
        name = value.name if first_id == value.id else f"{value.name} ({value.id})"
        self.members[name] = value
        return name
