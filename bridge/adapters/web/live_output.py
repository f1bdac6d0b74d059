"""The latest output of each running call, for a client that connects while the call runs."""

from contextlib import aclosing

from codriver.bridge.harness.events import CallFinished, CallStarted, CallStreamed
from codriver.bridge.room.events import Redacted, TaskEnded
from codriver.bridge.room.room import Room

MAX_TAIL_CHARACTERS = 1000


class LiveOutput:
    def __init__(self, room: Room) -> None:
        self._room = room
        self._tails_by_task: dict[int, str] = {}

    def get_tails(self) -> dict[int, str]:
        """Redacted again, as a secret may have been set since the output arrived."""
        redact_text = self._room.event_log.redactor.redact_text
        return {task_id: redact_text(text) for task_id, text in self._tails_by_task.items()}

    async def follow_calls(self) -> None:
        """Runs until cancelled. The log does not store `CallStreamed` events."""
        tails = self._tails_by_task
        async with aclosing(self._room.follow_entries()) as entries:
            async for entry in entries:
                match entry.event, entry.task:
                    case CallStreamed(text), int(task_id):
                        tails[task_id] = (tails.get(task_id, "") + text)[-MAX_TAIL_CHARACTERS:]
                    case CallStarted() | CallFinished() | TaskEnded(), int(task_id):
                        tails.pop(task_id, None)
                    case Redacted(), _:
                        tails.clear()
