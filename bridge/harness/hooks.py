"""The callbacks through which a running task reaches its host, such as a room."""

from collections.abc import Sequence
from typing import Any

from codriver.bridge.harness.events import TaskEvent
from codriver.bridge.harness.state import TaskState, UserMessage


class TaskHooks:
    """The defaults are for an unattended task."""

    def emit_event(self, event: TaskEvent) -> None:
        """`CallStarted` precedes the call. If this raises, the call does not run."""

    def requires_approval(self) -> bool:
        """Whether a call that is not read-only pauses the task."""
        return False

    def is_attended(self) -> bool:
        """Whether a person may answer a command that waits for input."""
        return False

    def can_answer(self) -> bool:
        """Whether `ASK:` pauses the task. Otherwise it ends with the reason `needs_input`."""
        return False

    def read_user_messages(self, after_seq: int) -> Sequence[UserMessage]:
        """Returns the task's messages after `after_seq`, in order, without consuming them.

        While an order is unread, no call starts and no verdict is final.
        """
        return ()

    def save_state(self, state: TaskState) -> None:
        """Stores `state` for `continue_task`. If this raises before a call, it does not run."""

    async def load_tools(self) -> Sequence[type[Any]]:
        """Returns the `Tool` subclasses that the host adds for a capable model."""
        return ()

    async def wait_for_terminal(self, terminal: str | None = None) -> str | None:
        """Waits while a person drives `terminal` (by default the task's); returns what they ran."""
        return None
