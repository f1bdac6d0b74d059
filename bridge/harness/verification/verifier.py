"""The `Verifier` interface, and the context that it receives."""

import re
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from codriver.bridge.harness.result import Verdict
from codriver.bridge.harness.state import TaskState
from codriver.bridge.models.protocol import Model, ModelResponse
from codriver.sandbox.protocol import TaskSandbox

MARKER = re.compile(
    r"(?m)(?:^[ *#>`_-]*|(?<=[.!] ))(DONE|BLOCKED|^Done|^Blocked)[*_]*(?::[*_]*|\.?$) *"
)

# Receives the task's model, and yields the reviewer, or None if there is to be no review.
ReviewerFactory = Callable[[Model], AbstractAsyncContextManager[Model | None]]


def open_no_reviewer(task_model: Model) -> AbstractAsyncContextManager[None]:
    return nullcontext()


@dataclass
class VerificationContext:
    state: TaskState
    # The model's last response, which has no tool calls.
    response: ModelResponse
    sandbox: TaskSandbox
    check_timeout: float
    uses_native_calls: bool
    open_reviewer: Callable[[], AbstractAsyncContextManager[Model | None]] = nullcontext

    @property
    def marker(self) -> str | None:
        """The last marker in the response: "DONE", "BLOCKED" or None."""
        markers = MARKER.findall(self.response.text)
        return markers[-1].upper() if markers else None

    @property
    def claim(self) -> str:
        """The text of the response without its markers."""
        return MARKER.sub("", self.response.text).strip()


# Returns a verdict, or None to defer to the next verifier in the pipeline.
Verifier = Callable[[VerificationContext], Awaitable[Verdict | None]]


def get_last_output(state: TaskState) -> str:
    return get_output_tail(state.records[-1].step.output) if state.records else ""


def get_output_tail(output: str) -> str:
    return output.strip()[-200:]
