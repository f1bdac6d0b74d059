"""Model requests without tools: answers to questions, and advice on tasks that may not run."""

import asyncio

from codriver.bridge.harness.questions import answer_question
from codriver.bridge.models.protocol import ModelError
from codriver.bridge.room.core import RoomCore
from codriver.bridge.room.events import Answered, Member, Noted, Said
from codriver.bridge.room.limits import MAX_PENDING_QUESTIONS
from codriver.bridge.room.memory import RoomMemory
from codriver.bridge.room.permissions import BusyError
from codriver.sandbox.protocol import SandboxError

# A quicker answer needs no progress line in the chat.
PROGRESS_DELAY_SECONDS = 3


class Questions:
    def __init__(self, room: RoomCore, memory: RoomMemory) -> None:
        self._room, self._memory, self._pending = room, memory, room.pending_answers

    def submit_question(self, by: Member, text: str, *, advice: bool) -> None:
        if len(self._pending) >= MAX_PENDING_QUESTIONS:
            raise BusyError(f"{MAX_PENDING_QUESTIONS} questions are waiting already. Ask later.")
        self._room.event_log.record_event(Said(by, f"/ai !{text}" if advice else f"/ai {text}"))
        request = asyncio.create_task(self._request_answer(text, advice))
        self._pending[request] = by
        self._room.background.spawn_task(self._record_answer(request, by, advice))

    def cancel_questions(self, by: Member, *, of_others: bool) -> bool:
        """Cancel the questions of `by`, or everyone's. Return whether there was one."""
        requests = [it for it, asker in self._pending.items() if of_others or asker.id == by.id]
        for request in requests:
            if request.cancel():
                notice = f"{by.name} stopped the answer for {self._pending[request].name}."
                self._room.event_log.record_event(Noted(notice))
        return bool(requests)

    async def _request_answer(self, text: str, advice: bool) -> str:
        room = self._room
        context = await self._memory.describe_room()
        return await answer_question(room.model, text, room.get_chat_history(), advice, context)

    async def _record_answer(self, request: asyncio.Task[str], by: Member, advice: bool) -> None:
        event_log = self._room.event_log
        try:
            await asyncio.wait([request], timeout=PROGRESS_DELAY_SECONDS)
            if not request.done():
                event_log.record_event(Noted(f"The AI is working on an answer for {by.name}."))
                await asyncio.wait([request])
            if not request.cancelled():
                event_log.record_event(Answered(by, request.result(), advice))
        except (ModelError, SandboxError) as error:
            event_log.record_event(Noted(f"No answer for {by.name}: {error}"))
        finally:
            request.cancel()
            del self._pending[request]
            event_log.changed.notify_all()
