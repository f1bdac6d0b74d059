"""What the model is told about its room: the notes, secrets, terminals and earlier tasks."""

import asyncio
from collections.abc import Callable

from codriver.bridge.harness.task import EarlierTask, Task
from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.events import Steered
from codriver.bridge.room.state import OpenTask
from codriver.bridge.room.task_history import summarize_task
from codriver.bridge.views.text import describe_scope, format_open_tasks
from codriver.prompts import render_prompt

MAX_EARLIER_TASKS = 50
MAX_EARLIER_ORDERS, MAX_ORDER_LENGTH = 10, 300
# For /ai QUESTION, which must fit a small model's context too. The terminals share their limit.
MAX_QUESTION_TASKS = 8
MAX_SCREEN_CHARACTERS = 3000


class RoomMemory:
    def __init__(self, room: RoomCore, get_secret_notes: Callable[[], list[str]]) -> None:
        self._room, self._state, self._get_secret_notes = room, room.state, get_secret_notes

    def build_task(self, task: OpenTask) -> Task:
        earlier_tasks = [
            EarlierTask(task_id, record.text, record.outcome, record.summary)
            for task_id, record in self._state.task_records.items()
            if record.outcome and task_id != task.number
        ]
        return Task(
            f"{task.text}\n{task.continuation or ''}".rstrip(),
            checks=tuple(task.checks),
            chat_history=self._room.get_chat_history(),
            previous_results=tuple(self._state.previous_results),
            earlier_tasks=tuple(earlier_tasks[-MAX_EARLIER_TASKS:]),
            notes=self.list_task_facts(task),
        )

    def list_task_facts(self, task: OpenTask) -> tuple[str, ...]:
        facts = self._list_room_facts()
        orders = [
            (task_id, entry.event.text[:MAX_ORDER_LENGTH])
            for task_id, record in self._state.task_records.items()
            for entry in record.inbox
            if task_id != task.number and isinstance(entry.event, Steered)
        ]
        if orders:
            facts.append(render_prompt("room.earlier_orders", orders=orders[-MAX_EARLIER_ORDERS:]))
        if len(terminals := self._room.sandbox.list_terminals()) > 1:
            facts.append(render_prompt("room.terminals", own=task.terminal, terminals=terminals))
        if self._room.settings.parallel_tasks > 1:
            facts.append(render_prompt("room.parallel"))
        return tuple(facts)

    async def describe_room(self) -> list[str]:
        """Return the context of `/ai QUESTION`. Any member may ask, and may read all of it."""
        status, facts = self._room.get_status(), self._list_room_facts()
        if records := list(self._state.task_records.items())[-MAX_QUESTION_TASKS:]:
            lines = [*(summarize_task(*item) for item in records), *format_open_tasks(status)]
            facts.append(render_prompt("room.tasks", lines=lines))
        terminals = self._room.sandbox.list_terminals()
        screens = await asyncio.gather(
            *(self._room.sandbox.read_screen(it.name) for it in terminals)
        )
        for terminal, screen in zip(terminals, screens, strict=True):
            text = screen.strip()[-MAX_SCREEN_CHARACTERS // len(terminals) :]
            facts.append(render_prompt("room.screen", terminal=terminal, text=text))
        return [describe_scope(status.scope), *facts]

    def _list_room_facts(self) -> list[str]:
        facts = [*self._room.sandbox.network.get_notes(), *self._get_secret_notes()]
        if self._state.notes:
            facts.append(render_prompt("room.notes", notes=self._state.notes.values()))
        return facts
