"""What members tell the model besides a task: orders, answers, continuations and notes."""

from codriver.bridge.harness.events import CallStarted
from codriver.bridge.room import events as e
from codriver.bridge.room import limits
from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.state import OpenTask
from codriver.bridge.room.task_queue import select_task


class Steering:
    """`Room` checks the permission of `by` before each method."""

    def __init__(self, room: RoomCore) -> None:
        self._room, self._event_log, self._state = room, room.event_log, room.state

    def steer_task(self, by: e.Member, text: str, task_id: int | None) -> None:
        if not (tasks := self._list_running(task_id)):
            subject = "No task is" if task_id is None else f"Task {task_id} is not"
            raise RefusedError(f"{subject} running. /continue TEXT resumes one that has ended.")
        task = select_task(tasks, by, "/steer #{} TEXT")
        self._event_log.record_event(e.Steered(by, _validate_text(text)), task.number)
        self._room.approvals.record_decision(task, by, False, "the task was steered")

    def answer_question(self, by: e.Member, text: str, task_id: int | None) -> None:
        if not (tasks := [task for task in self._list_running(task_id) if task.question]):
            subject = "The AI" if task_id is None else f"Task {task_id}"
            raise RefusedError(
                f"{subject} has no question waiting. /steer TEXT reaches a running task, "
                "and /continue TEXT one that has ended."
            )
        task = select_task(tasks, by, "/answer #{} TEXT")
        self._event_log.record_event(e.QuestionAnswered(by, _validate_text(text)), task.number)

    def select_ended_task(self, by: e.Member, task_id: int | None) -> int:
        """Return the id of the task to continue: `task_id`, or by default the last that ran."""
        state, is_parallel = self._state, self._room.settings.parallel_tasks > 1
        if task_id in state.task_records and state.task_records[task_id].is_agent:
            raise RefusedError(
                f"Task {task_id} is an external agent's. Its next call continues it."
            )
        records = {
            key: record
            for key, record in state.task_records.items()
            if not (record.external or record.is_agent)
        }
        if not records:
            raise RefusedError("There is no task to continue. /ai !TASK starts one.")
        if task_id is None:
            own_ids = [key for key in records if is_parallel and records[key].by.id == by.id]
            task_id = max(own_ids or records, key=lambda key: (records[key].started_seq, key))
        if task_id not in records:
            raise RefusedError(
                f"This room ran no task {task_id}; its last is task {max(records)}. "
                "If TEXT starts with a number, give the task's number before it."
            )
        if task_id in state.tasks:
            raise RefusedError(f"Task {task_id} has not ended. /steer TEXT gives it an order.")
        if not self._room.task_states.load_state(task_id):
            entries = self._event_log.store.read_task_entries(task_id)
            if any(isinstance(entry.event, CallStarted) for entry in entries):
                raise RefusedError(
                    f"Task {task_id} ran in an older codriver, which kept no context. "
                    "Give a new task that refers to it."
                )
        return task_id

    def add_note(self, by: e.Member, text: str) -> int:
        text = _validate_text(text)
        size = len(text) + sum(len(note.text) for note in self._state.notes.values())
        if size > limits.MAX_NOTES_CHARACTERS:
            raise RefusedError(
                f"The notes hold at most {limits.MAX_NOTES_CHARACTERS} characters in all. "
                "Remove one, or put long text in the `instructions` file."
            )
        self._event_log.record_event(e.NoteAdded(by, self._state.last_note_id + 1, text))
        return self._state.last_note_id

    def remove_note(self, by: e.Member, number: int) -> None:
        if number not in self._state.notes:
            raise RefusedError(f"There is no note {number}. /notes lists them.")
        self._event_log.record_event(e.NoteRemoved(by, number))

    def _list_running(self, task_id: int | None) -> list[OpenTask]:
        tasks = self._state.running_tasks.values()
        return [task for task in tasks if task_id in (None, task.number) and not task.is_stopping]


def _validate_text(text: str) -> str:
    if not (text := limits.validate_message(text).strip()):
        raise RefusedError("The text is empty.")
    return text
