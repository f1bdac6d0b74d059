"""Requests for a value that a client collects in a masked field, outside the chat and the log."""

import secrets
from collections.abc import Awaitable, Callable

from msgspec import Struct

from codriver.bridge.room.events import Member
from codriver.bridge.room.permissions import RefusedError

Consumer = Callable[[str], Awaitable[object]]


class MaskedPrompt(Struct, frozen=True):
    id: str
    label: str


class MaskedPrompts:
    """Each member has at most one open prompt, which accepts one value."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[str, Consumer]] = {}

    def open_prompt(self, member: Member, label: str, consumer: Consumer) -> MaskedPrompt:
        prompt = MaskedPrompt(secrets.token_hex(8), label)
        self._open[member.id] = prompt.id, consumer
        return prompt

    async def submit_value(self, member: Member, prompt_id: str, value: str) -> None:
        if member.id not in self._open or self._open[member.id][0] != prompt_id:
            raise RefusedError(
                "That prompt is closed, and the value was discarded. Repeat the command."
            )
        await self._open.pop(member.id)[1](value)
