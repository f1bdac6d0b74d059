"""The events that a running task emits."""

import re
from typing import Any

from msgspec import Struct

from codriver.bridge.harness.findings import Finding
from codriver.bridge.harness.result import Step


def _to_snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Event(Struct, frozen=True, tag_field="type", tag=_to_snake_case):
    """In JSON, `type` is the class name in snake case. It is stored, so never rename a subclass."""


class TurnStarted(Event, frozen=True):
    turn: int
    budget: int


class ModelStreamed(Event, frozen=True):
    """A chunk of a response. Never stored: `ModelSaid` follows with the full text."""

    text: str


class ModelSaid(Event, frozen=True):
    text: str


class CallStarted(Event, frozen=True):
    tool: str
    arguments: dict[str, Any]


class CallStreamed(Event, frozen=True):
    """A chunk of cleaned output. Never stored: `CallFinished` follows."""

    text: str


class InputWanted(Event, frozen=True):
    """The running command waits for a person. A secret is typed without echo."""

    secret: bool
    terminal: str = "main"


class CallFinished(Event, frozen=True):
    step: Step


class Blocked(Event, frozen=True):
    """The firewall refused these destinations."""

    targets: list[str]


class Nudged(Event, frozen=True):
    text: str


class Compacted(Event, frozen=True):
    """Earlier turns were replaced. The token counts are estimates of the prompt's size."""

    tokens_before: int
    tokens_after: int
    summary: str


class FindingReported(Event, frozen=True):
    finding: Finding


TaskEvent = (
    TurnStarted
    | ModelStreamed
    | ModelSaid
    | CallStarted
    | CallStreamed
    | InputWanted
    | CallFinished
    | Blocked
    | Nudged
    | Compacted
    | FindingReported
)
