"""Connects a running task to its room's log, terminal and approval mode."""

import asyncio
from collections.abc import Sequence

from codriver.bridge.harness.events import CallStarted, CallStreamed, Nudged, TaskEvent
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.state import TaskState, UserMessage
from codriver.bridge.harness.tools.base import Tool
from codriver.bridge.harness.tools.registry import is_shell_tool
from codriver.bridge.room import events as e
from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.state import OpenTask
from codriver.bridge.views.text import format_call
from codriver.prompts import render_prompt

# Streamed output is batched and truncated for chat. The terminal shows all of it.
STREAM_INTERVAL_SECONDS = 0.04
MAX_STREAM_CHARACTERS = 4000


class RoomTaskHooks(TaskHooks):
    def __init__(self, room: RoomCore, task: OpenTask) -> None:
        self._room = room
        self._task, self._task_id = task, task.number
        # It tracks this task's commands, so that a stop kills no others.
        self.sandbox = room.sandbox.bind_terminal(task.terminal)
        self._checkpoint: asyncio.Task[None] | None = None
        self._output = ""

    def start_checkpoint(self) -> None:
        """The checkpoint overlaps the first model request. The first tool call waits for it."""
        self._checkpoint = asyncio.create_task(
            self._room.checkpoints.checkpoint_before_task(self._task_id)
        )

    async def wait_for_checkpoint(self) -> None:
        if self._checkpoint:
            await asyncio.gather(self._checkpoint, return_exceptions=True)

    def emit_event(self, event: TaskEvent) -> None:
        if isinstance(event, CallStreamed):
            self._buffer_output(event.text)
            return
        self._flush_output()
        self._room.event_log.record_event(event, self._task_id)
        # The terminal already echoes shell commands.
        match event:
            case CallStarted(tool, arguments) if not is_shell_tool(tool):
                self._room.terminal_control.write_note(
                    f"▸ {format_call(tool, arguments)[:200]}", self.sandbox.default_terminal
                )
            case Nudged(text):
                self._room.terminal_control.write_note(f"▸ {text}", self.sandbox.default_terminal)

    def requires_approval(self) -> bool:
        return self._room.state.ai != "auto"

    def can_answer(self) -> bool:
        return True

    async def load_tools(self) -> Sequence[type[Tool]]:
        return [*self._room.model_tools, *await self._room.mcp_client.load_tools()]

    def save_state(self, state: TaskState) -> None:
        self._room.task_states.save_state(self._task_id, state)

    def read_user_messages(self, after_seq: int) -> Sequence[UserMessage]:
        messages = []
        for entry in self._room.state.task_records[self._task_id].inbox:
            match entry.event if entry.seq > after_seq else None:
                case e.Steered(by, text):
                    messages.append(UserMessage("order", by.name, text, entry.seq))
                case e.QuestionAnswered(by, text):
                    messages.append(UserMessage("answer", by.name, text, entry.seq))
                case e.Said(by, text) if self._room.is_granted(by):
                    messages.append(UserMessage("talk", by.name, text, entry.seq))
                case e.NoteAdded(by, number, text):
                    messages.append(UserMessage("note", by.name, f"{number}. {text}", entry.seq))
                case e.NoteRemoved(by, number):
                    text = render_prompt("room.note_removed", number=number)
                    messages.append(UserMessage("note", by.name, text, entry.seq))
        return messages

    def is_attended(self) -> bool:
        return self._room.members.is_attended()

    async def wait_for_terminal(self, terminal: str | None = None) -> str | None:
        if self._checkpoint and self._is_call_next():
            await asyncio.shield(self._checkpoint)
        return await self._room.terminal_control.wait_until_released(
            terminal or self.sandbox.default_terminal
        )

    def _is_call_next(self) -> bool:
        """False before the first model request, which does not wait for the checkpoint."""
        return self._task.turn > 0

    def _buffer_output(self, text: str) -> None:
        if not self._output:
            asyncio.get_running_loop().call_later(STREAM_INTERVAL_SECONDS, self._flush_output)
        self._output += text
        if len(self._output) > MAX_STREAM_CHARACTERS:
            self._output = "…" + self._output[-MAX_STREAM_CHARACTERS:]

    def _flush_output(self) -> None:
        if self._output:
            self._room.event_log.record_event(CallStreamed(self._output), self._task_id)
            self._output = ""


class AgentTaskHooks(RoomTaskHooks):
    def _is_call_next(self) -> bool:
        return True
