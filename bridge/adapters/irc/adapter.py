"""The IRC connector. A member is the services account in a message's tag, never a nick."""

import asyncio
import re
from contextlib import AsyncExitStack

from irctokens.line import Line

from codriver.bridge.adapters.connector import Connector
from codriver.bridge.adapters.event_filter import truncate_lines, wrap_lines
from codriver.bridge.adapters.irc.options import Options
from codriver.bridge.adapters.irc.roster import get_sender, get_tag
from codriver.bridge.adapters.irc.session import Session
from codriver.bridge.adapters.options import create_tls_context, split_address
from codriver.bridge.room.commands import CommandResponse
from codriver.bridge.room.events import ApprovalAsked, Entry, Member, QuestionAsked, TaskEnded
from codriver.bridge.token_bucket import TokenBucket
from codriver.errors import UsageError
from codriver.sandbox.output import printable

# A verdict may exceed the burst, so that it does not wait behind progress.
BURST_LINES, VERDICT_EXTRA_LINES = 5, 2
MAX_REQUEST_LINES, MAX_PRIVATE_LINES = 20, 30
# Of a line's 512 bytes, the server takes up to this many for our nick, user and host.
SOURCE_BYTES = 120


class Adapter(Connector):
    max_message_lines = 9

    def __init__(self, options: Options) -> None:
        self.options = options
        self._host, self._port = split_address(options.server, 6697 if options.tls else 6667)
        if not re.fullmatch(r"[#&][^\s,\x00-\x1f]{1,63}", options.channel):
            raise UsageError(f"irc: the channel is {options.channel!r}; give one like '#team'")
        for key in ("nick", "owner"):
            if not re.fullmatch(r"[^\s:,!*\x00-\x1f]+", getattr(options, key)):
                raise UsageError(f"irc: the {key} is {getattr(options, key)!r}; give one word")
        self._password = options.read_password("irc", required=bool(options.account))
        self._tls = create_tls_context(options.certificate) if options.tls else None
        super().__init__("irc", f"irc {self._host}/{options.channel}", options.room)

    async def connect(self, stack: AsyncExitStack) -> None:
        options = self.options
        reader, writer = await asyncio.open_connection(self._host, self._port, ssl=self._tls)
        stack.callback(writer.close)
        self._session = Session(reader, writer, options.nick)
        self._roster = self._session.roster
        await self._session.register_connection(options.account or options.nick, self._password)
        await self._session.join_channel(options.channel)
        self._send_limit = TokenBucket(BURST_LINES, options.lines_per_second)
        # JOIN and WHO count towards the server's flood limit.
        self._send_limit.reserve_tokens(2)

    async def listen(self) -> None:
        while True:
            was_muted = self._session.is_muted
            has_readers = len(self._roster.accounts) > 1 and not was_muted
            (self.audience.set if has_readers else self.audience.clear)()
            line = await self._session.read_line()
            if self._session.is_muted and not was_muted:
                self.log_status(f"{line.params[-1]}; give {self._session.nick} voice (+v)")
            if line.command == "PRIVMSG" and self._is_new_message(line):
                await self._handle_message(
                    get_sender(line), get_tag(line, "account"), line.params[-1]
                )

    async def send(self, text: str, entry: Entry | None = None) -> None:
        must_arrive = entry and isinstance(entry.event, ApprovalAsked | QuestionAsked | TaskEnded)
        while True:
            rejected_count = self._session.rejected_count
            await self._send_lines(text, entry)
            if not must_arrive:
                return
            self._send_limit.reserve_tokens()
            await self._session.wait_for_receipt()
            if self._session.rejected_count == rejected_count:
                return
            await self.audience.wait()

    async def _send_lines(self, text: str, entry: Entry | None) -> None:
        event = entry.event if entry else None
        is_request = isinstance(event, ApprovalAsked)
        max_lines = MAX_REQUEST_LINES if is_request else self.get_max_lines(entry)
        advance_seconds = (
            VERDICT_EXTRA_LINES / self.options.lines_per_second
            if isinstance(event, TaskEnded)
            else 0
        )
        for line in self._split_lines(self._roster.suppress_highlights(text), max_lines):
            if entry and self.event_filter.is_superseded(entry):
                return
            await asyncio.sleep(self._send_limit.reserve_tokens() - advance_seconds)
            self._session.send_command("PRIVMSG", self.options.channel, line)

    async def send_response(self, member: Member, reply: CommandResponse) -> None:
        await (self.whisper if "\n" in reply.text else super().send_response)(member, reply)

    async def whisper(self, member: Member, reply: CommandResponse) -> None:
        text = reply.text
        if reply.file:
            text += " IRC carries no files: `codriver report` or the web room gives it as one.\n"
            text += printable(reply.file.data.decode())
        for line in self._split_lines(text, MAX_PRIVATE_LINES):
            await asyncio.sleep(self._send_limit.reserve_tokens())
            # Another user may have taken the nick during the sleep.
            if nick := self._roster.nicks.get(member.id):
                self._session.send_command("NOTICE", nick, line)

    def _is_new_message(self, line: Line) -> bool:
        join_time = self._session.join_time
        return (
            self._roster.is_same_name(line.params[0], self.options.channel)
            and not self._roster.is_same_name(get_sender(line), self._session.nick)
            and not line.params[-1].startswith("\x01")
            and not get_tag(line, "batch")
            and (get_tag(line, "time") or join_time) >= join_time
        )

    async def _handle_message(self, nick: str, account: str | None, text: str) -> None:
        guest = Member(
            f"irc:~{self._roster.fold_case(nick)}", f"{nick} (not logged in)", verified=False
        )
        member = self._build_member(account) if account else guest
        self._roster.record_speaker(nick, account, member.id)
        if member.owner:
            # The owner may grant an account that has not spoken yet.
            for mentioned in self._roster.find_mentioned_accounts(text):
                self.room.add_member(self._build_member(mentioned))
        await self.hear(member, text, bot_name=self._session.nick)

    def _build_member(self, account: str) -> Member:
        owner = self._roster.is_same_name(account, self.options.owner)
        return Member(f"irc:{self._roster.fold_case(account)}@{self._host}", account, owner)

    def _split_lines(self, text: str, max_lines: int) -> list[str]:
        width = 512 - SOURCE_BYTES - len(f"PRIVMSG {self.options.channel:30} :\r\n".encode())
        return truncate_lines(wrap_lines(text, width), max_lines)
