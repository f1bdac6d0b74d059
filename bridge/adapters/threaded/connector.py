"""The base class of adapters on which a task is one edited message with a thread and buttons."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from codriver.bridge.adapters.connector import MAX_RETRY_SECONDS, Connector, parse_addressed_command
from codriver.bridge.adapters.event_filter import FULL_TEXT_HINT, build_transcript, truncate_to_fit
from codriver.bridge.adapters.threaded import controls
from codriver.bridge.adapters.threaded.options import BotOptions
from codriver.bridge.adapters.threaded.transport import (
    Destination,
    Message,
    RequestRejectedError,
    Transport,
)
from codriver.bridge.room import events as e
from codriver.bridge.room.commands import Attachment, CommandResponse, run_operation
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.token_bucket import TokenBucket
from codriver.bridge.views.text import MAX_OUTPUT_CHARACTERS
from codriver.errors import UsageError

# Slack allows about one post a second and 50 edits a minute; Discord, 5 of each in 5 s.
POST_BURST, POSTS_PER_SECOND = 3, 1.0
EDIT_BURST, EDITS_PER_SECOND = 2, 0.5
EDIT_BATCH_SECONDS = 0.3
MAX_VERDICT_LENGTH = 1000
MAX_NAME_CHARACTERS = 40
# Both networks write a mention of a user in this form.
USER_MENTION = re.compile(r"<@!?([A-Z0-9]+)(?:\|[^<>]*)?>")
BOT_NAME = "codriver"


@dataclass
class TaskMessage:
    message_id: str
    thread: Destination
    parts: list[str]
    posted_count: int = 1
    is_truncated: bool = False
    edit_task: asyncio.Task[None] | None = None
    # The location and text of the approval request that still shows its buttons.
    request: tuple[Destination, str, str] | None = None
    edit_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ThreadedConnector(Connector):
    """A subclass implements `listen`, and a `connect` that ends with `start_session`."""

    max_progress_lines, max_message_lines = 12, 40

    def __init__(self, network: str, options: BotOptions) -> None:
        super().__init__(network, f"{network} {options.channel}", options.room)
        self.channel, self._owner_id = Destination(str(options.channel)), str(options.owner)
        self._task_messages: dict[int, TaskMessage] = {}
        self._task_ids_by_thread: dict[str, int] = {}
        # By member id: where the member last wrote or pressed a button.
        self.reply_destinations: dict[str, Destination] = {}
        self._post_limit = TokenBucket(POST_BURST, POSTS_PER_SECOND)
        self._edit_limit = TokenBucket(EDIT_BURST, EDITS_PER_SECOND)

    def start_session(self, transport: Transport, bot_id: str) -> None:
        if bot_id == self._owner_id:
            raise UsageError("the owner is the bot itself; give your own user id")
        self._transport, self._bot_id = transport, bot_id
        self.audience.set()

    # Input

    def build_member(self, user_id: str, name: str) -> e.Member:
        # With the id in it, no name that a user can choose matches in `!grant NAME`.
        label = f"{name[:MAX_NAME_CHARACTERS]} ({user_id})"
        return e.Member(f"{self.network}:{user_id}", label, user_id == self._owner_id)

    def get_user_id(self, member: e.Member) -> str:
        return member.id.removeprefix(f"{self.network}:")

    async def receive_message(
        self, member: e.Member, text: str, thread_id: str | None, mentions: Mapping[str, str]
    ) -> None:
        """`mentions` maps the ids of the users that `text` mentions to their names."""
        self.reply_destinations[member.id] = self.channel._replace(thread_id=thread_id)
        if member.owner:
            # The owner may grant someone who has not spoken yet.
            for user_id in mentions.keys() - {self._bot_id}:
                self.room.add_member(self.build_member(user_id, mentions[user_id]))
        text = text.strip()
        if (mention := USER_MENTION.match(text)) and mention[1] == self._bot_id:
            text = f"{BOT_NAME}: {text[mention.end() :].lstrip(':, ') or 'help'}"
        text = USER_MENTION.sub(r"@\1", text)
        if thread_id:
            if command := parse_addressed_command(text, BOT_NAME):
                text = "/{} {}".format(*command)
            try:
                task_id = self._task_ids_by_thread.get(thread_id)
                text = controls.bind_command_to_task(self.room, text, task_id)
            except RefusedError as refusal:
                self.queue_response(member, CommandResponse(str(refusal), refused=True))
                return
        await self.hear(member, text, bot_name=BOT_NAME)

    async def press_button(self, member: e.Member, action_id: str) -> CommandResponse | None:
        """Return the refusal, if there is one."""
        action = partial(controls.run_button_action, self.room, member, action_id)
        is_limited = not self.room.is_granted(member)
        return await run_operation(self.room, member, action, rate_limited=is_limited)

    # Output

    async def send(self, text: str, entry: e.Entry | None = None) -> None:
        if not entry or not (task_id := entry.task):
            await self._post_full_text(self.channel, Message(text))
            return
        event, message = entry.event, self._task_messages.get(task_id)
        if isinstance(event, e.TaskQueued | e.TaskContinued):
            await self._open_task_message(task_id, text)
            return
        if not message:
            if task_id not in self.room.state.tasks and not isinstance(event, e.TaskEnded):
                await self._post_full_text(self.channel, Message(text))
                return
            message = await self._open_task_message(task_id, f"task {task_id}")
        if isinstance(event, e.ApprovalAsked | e.ApprovalDecided | e.Steered | e.TaskEnded):
            await self._remove_request_buttons(message)
        if isinstance(event, e.TaskEnded):
            await self._post_verdict(task_id, message, text, event)
            return
        if isinstance(event, e.ApprovalAsked):
            buttons = (*controls.build_request_buttons(event), controls.build_stop_button(task_id))
            request = Message(text, buttons, self._owner_id)
            message.request = await self._post_full_text(message.thread, request)
            text = f"Request {event.number} is in the thread."
        elif isinstance(event, e.QuestionAsked):
            await self._post_full_text(message.thread, Message(text, (), self._owner_id))
            text = "The AI's question is in the thread."
        message.parts.append(self.truncate_text(text, self.get_max_lines(entry)))
        message.is_truncated |= message.parts[-1] != text
        if not message.edit_task or message.edit_task.done():
            message.edit_task = self.spawn_task(self._apply_edits(task_id, message))

    async def send_response(self, member: e.Member, reply: CommandResponse) -> None:
        if reply.secret or reply.file or self.truncate_text(reply.text) != reply.text:
            await self.whisper(member, reply)
        else:
            await self.send_short_response(member, reply.text)

    async def send_short_response(self, member: e.Member, text: str) -> None:
        """Reply where `member` wrote. `text` fits in a message, and holds nothing secret."""
        destination = self.reply_destinations.get(member.id, self.channel)
        await self._post_full_text(destination, Message(f"to {member.name}: {text}"))

    async def whisper(self, member: e.Member, reply: CommandResponse) -> None:
        # Not through `_post_full_text`, which falls back to the channel.
        text = self.truncate_text(reply.text)
        files = [Attachment("message.txt", reply.text.encode())] if text != reply.text else []
        try:
            await self.wait_for_post_limit()
            direct = Destination(
                await self._transport.open_direct_channel(self.get_user_id(member))
            )
            await self._transport.post_message(direct, Message(text))
            for file in filter(None, (*files, reply.file)):
                await self._upload_file(direct, file)
        except RequestRejectedError as error:
            notice = f"I cannot send you a direct message ({error}). Allow them, and try again."
            await self.send_short_response(member, notice)

    async def wait_for_post_limit(self) -> None:
        await asyncio.sleep(self._post_limit.reserve_tokens())

    def truncate_text(self, text: str, max_lines: int = 0, max_length: int = 0) -> str:
        """By default, apply the limits of one message."""
        transport = self._transport
        return truncate_to_fit(
            text,
            max_lines or self.max_message_lines,
            lambda it: transport.measure_text(it) <= (max_length or transport.max_text_length),
        )

    async def _open_task_message(self, task_id: int, text: str) -> TaskMessage:
        summary = self.truncate_text(text, self.max_progress_lines)
        buttons = (controls.build_stop_button(task_id),)
        _, message_id = await self._post_message(self.channel, Message(summary, buttons))
        message = TaskMessage(message_id, self.channel, [summary], is_truncated=summary != text)
        self._task_messages[task_id] = message
        try:
            thread_id = await self._transport.create_thread(message_id, f"task {task_id}")
        except RequestRejectedError as error:
            self.log_status(f"cannot create a thread, so the channel is used: {error}")
        else:
            message.thread = self.channel._replace(thread_id=thread_id)
            self._task_ids_by_thread[thread_id] = task_id
        return message

    async def _apply_edits(self, task_id: int, message: TaskMessage) -> None:
        while message.posted_count < len(message.parts):
            await asyncio.sleep(EDIT_BATCH_SECONDS)
            await asyncio.sleep(self._edit_limit.reserve_tokens())
            message.posted_count = len(message.parts)
            text = self.truncate_text("\n".join(message.parts))
            async with message.edit_lock:
                await self._edit_task_message(message, text, controls.build_stop_button(task_id))

    async def _edit_task_message(
        self, message: TaskMessage, text: str, *buttons: controls.Button
    ) -> None:
        content = Message(text, buttons)
        try:
            await self._transport.edit_message(self.channel, message.message_id, content)
        except RequestRejectedError:
            # A moderator may have deleted it.
            _, message.message_id = await self._post_message(self.channel, content)

    async def _remove_request_buttons(self, message: TaskMessage) -> None:
        if message.request:
            destination, message_id, text = message.request
            with suppress(RequestRejectedError):
                await self._transport.edit_message(destination, message_id, Message(text))
            message.request = None

    async def _post_verdict(
        self, task_id: int, message: TaskMessage, verdict: str, ended: e.TaskEnded
    ) -> None:
        # The verdict is truncated separately, so that its first line is always displayed.
        summary = self.truncate_text(verdict, max_length=MAX_VERDICT_LENGTH)
        free_length = self._transport.max_text_length - self._transport.measure_text(summary) - 1
        progress = "\n".join(message.parts)
        text = f"{self.truncate_text(progress, max_length=free_length)}\n{summary}"
        # An edit in flight must complete first, or it would overwrite the verdict.
        async with message.edit_lock:
            if message.edit_task:
                message.edit_task.cancel()
            await self._edit_task_message(message, text)
        if (
            message.is_truncated
            or text != f"{progress}\n{verdict}"
            or any(len(step.output) > MAX_OUTPUT_CHARACTERS for step in ended.result.steps)
        ):
            await self._attach_file(message.thread, build_transcript(task_id, ended, verdict))
        del self._task_messages[task_id]

    async def _post_full_text(
        self, destination: Destination, message: Message
    ) -> tuple[Destination, str, str]:
        """Attach text that exceeds a message. Return the destination, id and text as posted."""
        if (text := self.truncate_text(message.text)) != message.text:
            await self._attach_file(destination, Attachment("message.txt", message.text.encode()))
        return *await self._post_message(destination, message._replace(text=text)), text

    async def _post_message(
        self, destination: Destination, message: Message
    ) -> tuple[Destination, str]:
        """Fall back to the channel, and then to a notice. Retry while even that is rejected."""
        notice = Message(f"The server rejected a message; {FULL_TEXT_HINT}.")
        attempts = [(destination, message), (self.channel, message), (self.channel, notice)]
        while True:
            for target, content in dict.fromkeys(attempts):
                await self.wait_for_post_limit()
                try:
                    return target, await self._transport.post_message(target, content)
                except RequestRejectedError as error:
                    self.log_status(f"cannot post a message: {error}")
            # The connection is kept: Discord resets the token of a bot that logs in too often.
            await asyncio.sleep(MAX_RETRY_SECONDS)

    async def _attach_file(self, destination: Destination, file: Attachment) -> None:
        with suppress(RequestRejectedError):
            await self._upload_file(destination, file)

    async def _upload_file(self, destination: Destination, file: Attachment) -> None:
        await self.wait_for_post_limit()
        try:
            await self._transport.upload_file(destination, file)
        except RequestRejectedError as error:
            notice = f"The server rejected {file.name} ({error}); {FULL_TEXT_HINT}."
            await self._transport.post_message(destination, Message(self.truncate_text(notice)))
