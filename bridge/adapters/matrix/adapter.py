"""The Matrix connector. A member is a user id, and a task is one message that is edited."""

import asyncio
import re
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import nio

from codriver.bridge.adapters.connector import Connector
from codriver.bridge.adapters.event_filter import build_transcript
from codriver.bridge.adapters.matrix import content
from codriver.bridge.adapters.matrix.content import truncate_text
from codriver.bridge.adapters.matrix.options import Options
from codriver.bridge.adapters.matrix.session import Session, require_success
from codriver.bridge.room.commands import Attachment, CommandResponse
from codriver.bridge.room.events import ApprovalAsked, Entry, Member, TaskEnded
from codriver.bridge.token_bucket import TokenBucket
from codriver.errors import UsageError

MAX_PROGRESS_LINES, MAX_MESSAGE_LINES = 12, 80
# Synapse allows 10 messages at once and then one in 5 s. Progress leaves some for verdicts.
EDIT_BURST, EDITS_PER_SECOND = 3, 0.1
EDIT_BATCH_SECONDS = 0.3
DECRYPTION_FAILED = (
    "I could not decrypt that. Let your client send to unverified devices, and try again."
)


@dataclass
class TaskMessage:
    event_id: str
    parts: list[str]
    edit_task: asyncio.Task[None] | None = None
    posted_count: int = 1

    def format_text(self) -> str:
        return truncate_text("\n".join(self.parts), MAX_MESSAGE_LINES)


class Adapter(Connector):
    max_progress_lines, max_message_lines = MAX_PROGRESS_LINES, MAX_MESSAGE_LINES

    def __init__(self, options: Options) -> None:
        self.options = options
        if not re.fullmatch(r"https?://[^\s/]\S*", options.homeserver):
            raise UsageError(f"matrix: the homeserver is {options.homeserver!r}; give an https URL")
        for key in ("user", "owner"):
            if not re.fullmatch(r"@[^\s:]+:\S+", name := getattr(options, key)):
                raise UsageError(f"matrix: the {key} is {name!r}; give one like @name:example.org")
        if options.channel and not re.fullmatch(r"[!#]\S+", options.channel):
            raise UsageError(f"matrix: the channel is {options.channel!r}; give an id or an alias")
        if options.owner == options.user:
            raise UsageError("matrix: the owner is the user; give codriver an account of its own")
        self._password = options.read_password("matrix")
        self._task_messages: dict[int, TaskMessage] = {}
        self._post_lock = asyncio.Lock()
        self._edit_limit = TokenBucket(EDIT_BURST, EDITS_PER_SECOND)
        label = f"matrix {options.user} {options.channel or ''}".strip()
        super().__init__("matrix", label, options.room)

    async def connect(self, stack: AsyncExitStack) -> None:
        self._session = Session(self.options, self.room.settings.home / "matrix" / self.room_name)
        self._client = self._session.client
        stack.push_async_callback(self._client.close)
        await self._session.log_in(self._password)
        self._channel: str = self.options.channel or self._session.stored.channel
        if self._channel.startswith("#"):
            resolved = await self._client.room_resolve_alias(self._channel)
            if getattr(resolved, "status_code", None) == "M_NOT_FOUND":
                raise UsageError(f"there is no room {self._channel}; check the alias")
            self._channel = require_success(resolved).room_id
        await self._session.sync_events(first=True)
        self._warned_users: set[str] = set()
        if self._channel in self._client.rooms:
            self.audience.set()
        else:
            self.log_status(f"waiting for {self.options.owner} to invite it to a room")

    async def listen(self) -> None:
        while True:
            await self._accept_invitation()
            rooms = (await self._session.sync_events()).rooms
            if self._channel in rooms.leave and self.audience.is_set():
                raise ConnectionError("the bot was removed from the room")
            if joined := rooms.join.get(self._channel):
                for event in self._select_new_events(joined.timeline.events):
                    await self._handle_event(event)
                self.audience.set()

    async def send(self, text: str, entry: Entry | None = None) -> None:
        transaction_id = f"{entry.seq}-{entry.at}" if entry else None
        if not entry or not entry.task or isinstance(entry.event, ApprovalAsked):
            await self._post_full_text(self._channel, text, transaction_id)
        elif isinstance(entry.event, TaskEnded):
            await self._post_verdict(entry.task, text, entry.event, f"{transaction_id}")
        elif message := self._task_messages.get(entry.task):
            message.parts.append(truncate_text(text, self.get_max_lines(entry)))
            if not message.edit_task or message.edit_task.done():
                message.edit_task = self.spawn_task(self._apply_edits(message))
        else:
            text = truncate_text(text, MAX_PROGRESS_LINES)
            notice = content.build_notice(text)
            event_id = await self._session.post_message(self._channel, notice, transaction_id)
            self._task_messages[entry.task] = TaskMessage(event_id, [text])

    async def whisper(self, member: Member, reply: CommandResponse) -> None:
        room_id = await self._open_private_room(member.id.removeprefix("matrix:"))
        await self._post_full_text(room_id, reply.text)
        if reply.file and not await self._session.post_file(room_id, reply.file):
            await self._post_full_text(
                room_id, "The server refused the file. Use `codriver report`."
            )

    async def _accept_invitation(self) -> None:
        if self.audience.is_set():
            return
        for room_id, invited in list(self._client.invited_rooms.items()):
            is_expected = not self.options.channel or room_id == self._channel
            if is_expected and invited.inviter == self.options.owner:
                self._channel = self._session.stored.channel = room_id
                self._session.save_login()
                if isinstance(joined := await self._client.join(room_id), nio.JoinResponse):
                    return
                self.log_status(f"cannot join {room_id}: {joined.message}")
                del self._client.invited_rooms[room_id]

    def _select_new_events(self, events: list[Any]) -> list[Any]:
        """Discard the backlog of a newly joined room: all up to the bot's last membership event."""
        start = 0 if self.audience.is_set() else len(events)
        for index, event in enumerate(events):
            if isinstance(event, nio.RoomMemberEvent) and event.state_key == self.options.user:
                start = index + 1
        return events[start:]

    async def _handle_event(self, event: Any) -> None:
        if getattr(event, "sender", None) == self.options.user:
            return
        if isinstance(event, nio.MegolmEvent) and event.sender not in self._warned_users:
            self._warned_users.add(event.sender)
            refusal = CommandResponse(DECRYPTION_FAILED, refused=True)
            self.queue_response(self._build_member(event.sender), refusal)
        is_text = isinstance(event, nio.RoomMessageText)
        if is_text and (text := content.extract_text(event.source["content"])):
            member = self._build_member(event.sender)
            if member.owner:
                # The owner may grant someone who has not spoken yet.
                for mentioned in self._client.rooms[self._channel].users.keys() & text.split():
                    self.room.add_member(self._build_member(mentioned))
            await self.hear(member, text, bot_name=self.options.user)

    def _build_member(self, user: str) -> Member:
        return Member(f"matrix:{user}", user, user == self.options.owner)

    async def _apply_edits(self, message: TaskMessage) -> None:
        while message.posted_count < len(message.parts):
            await asyncio.sleep(EDIT_BATCH_SECONDS)
            await asyncio.sleep(self._edit_limit.reserve_tokens())
            message.posted_count = len(message.parts)
            # An edit in flight must complete before the verdict, or it would overwrite it.
            async with self._post_lock:
                edit = content.build_edit(message.event_id, message.format_text())
                await self._session.post_message(self._channel, edit)

    async def _post_verdict(
        self, task: int, verdict: str, ended: TaskEnded, transaction_id: str
    ) -> None:
        message = self._task_messages.get(task)
        text = "\n".join([*(message.parts if message else []), verdict])
        truncated = truncate_text(text, MAX_MESSAGE_LINES)
        async with self._post_lock:
            if message and message.edit_task:
                message.edit_task.cancel()
        await self._session.post_message(
            self._channel,
            content.build_edit(message.event_id, truncated)
            if message
            else content.build_notice(truncated),
            transaction_id,
        )
        steps = ended.result.steps
        if truncated != text or any(
            truncate_text(s.output, MAX_PROGRESS_LINES - 1) != s.output for s in steps
        ):
            file = build_transcript(task, ended, verdict)
            await self._session.post_file(self._channel, file, f"{transaction_id}-file")
        self._task_messages.pop(task, None)

    async def _post_full_text(
        self, room_id: str, text: str, transaction_id: str | None = None
    ) -> None:
        if not content.fits_in_event(text):
            file = Attachment("message.txt", text.encode())
            attached = await self._session.post_file(
                room_id, file, transaction_id and f"{transaction_id}-file"
            )
            text = truncate_text(text, MAX_PROGRESS_LINES)
            text += "\nThe file above has it whole." if attached else ""
        await self._session.post_message(room_id, content.build_notice(text), transaction_id)

    async def _open_private_room(self, user: str) -> str:
        rooms = self._client.rooms
        for room_id, room in rooms.items():
            is_private = room_id in self._session.stored.private and room.encrypted
            if is_private and room.users.keys() == {user, self.options.user}:
                return str(room_id)
        created = await self._client.room_create(
            is_direct=True,
            preset=nio.RoomPreset.private_chat,
            invite=[user],
            initial_state=[nio.EnableEncryptionBuilder().as_dict()],
        )
        room_id = require_success(created).room_id
        self._session.stored.private.append(room_id)
        self._session.save_login()
        async with asyncio.timeout(60):
            while not (
                room_id in rooms and rooms[room_id].encrypted and user in rooms[room_id].users
            ):
                await asyncio.sleep(0.05)
        return str(room_id)
