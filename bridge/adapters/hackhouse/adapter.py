"""The hack-house connector. Chat, grants and the terminal are messages under the room key."""

import asyncio
import json
import re
from base64 import b64decode, b64encode
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from websockets.asyncio.client import connect

from codriver.bridge.adapters.connector import Connector
from codriver.bridge.adapters.event_filter import truncate_lines, wrap_lines
from codriver.bridge.adapters.hackhouse.acl import AclTracker
from codriver.bridge.adapters.hackhouse.login import log_in
from codriver.bridge.adapters.hackhouse.options import Options
from codriver.bridge.adapters.hackhouse.roster import Roster
from codriver.bridge.adapters.options import create_tls_context, split_address
from codriver.bridge.adapters.terminal.escapes import RESET
from codriver.bridge.room.commands import (
    CommandResponse,
    handle_command,
    parse_command,
    run_operation,
)
from codriver.bridge.room.events import Entry, Member
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.views.text import format_list
from codriver.errors import UsageError
from codriver.sandbox.protocol import MAIN_TERMINAL

MAX_LINE_BYTES = 1000
# The server replays its last 1000 messages to each newcomer in one frame, so ours stay small.
FRAME_BYTES, SCREEN_BYTES, SCREEN_SECONDS = 8192, 32768, 0.05
# The server drops a member who is silent for an hour.
KEEPALIVE_SECONDS = 600
DEFAULT_CERTIFICATE = "~/.cmd-chat/certs/server.pem"
CLAIM_NOTICE = (
    "This is a new login. If you are the owner, say !claim with the code on codriver's terminal."
)
UNTRUSTED_NOTICE = (
    "Not granted, as someone else may have put them on your list: {}. Say !grant NAME."
)


class Adapter(Connector):
    def __init__(self, options: Options) -> None:
        self.options = options
        host, port = split_address(options.server, 8000)
        self._address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if len({options.owner, options.nick} - {""}) < 2 or options.owner == "ai":
            raise UsageError("hackhouse: give the owner's name, which must differ from the nick")
        self._password = options.read_password("hackhouse")
        certificate, default_path = options.certificate, Path(DEFAULT_CERTIFICATE).expanduser()
        if not certificate and host in ("localhost", "127.0.0.1") and default_path.exists():
            certificate = default_path
        self._tls = create_tls_context(certificate) if options.tls else None
        if self._tls and certificate:
            # The certificate that the server makes for itself names only localhost.
            self._tls.check_hostname = False
        self._roster = Roster(options.owner)
        super().__init__("hackhouse", f"hack-house {self._address}", options.room)

    async def connect(self, stack: AsyncExitStack) -> None:
        url, key = await log_in(self._address, self.options.nick, self._password, self._tls)
        self._socket = await stack.enter_async_context(
            connect(url, ssl=self._tls, proxy=None, max_size=None, close_timeout=1)
        )
        self._fernet = Fernet(key)
        self._acl = AclTracker(self.room, self._roster, self.options.nick)
        self._receipts: dict[str, asyncio.Event] = {}
        self._status_task: asyncio.Task[None] | None = None
        self._screen_task: asyncio.Task[None] | None = None
        # The first frame holds the backlog too, which is left unread.
        users = json.loads(await self._socket.recv())["users"]
        stack.callback(self._roster.end_session)
        others = [user for user in users if user["username"] != self.options.nick]
        self._roster.start_session(self.room, key, others)

    async def listen(self) -> None:
        self._restart_publishing(screen=True)
        while True:
            (self.audience.set if self._roster else self.audience.clear)()
            match json.loads(await self._socket.recv()):
                case {"type": "message", "data": {"text": str(token), "username": str(name)}}:
                    await self._handle_frame(name, token)
                case {"type": "user_joined", "user_id": str(login), "username": str(name)}:
                    if name != self.options.nick:
                        self._roster.add_login(login, name)
                    if self._roster.must_claim(name):
                        member = self._roster.get_member(name)
                        self.queue_response(member, CommandResponse(CLAIM_NOTICE))
                    self._restart_publishing(screen=True)
                case {"type": "user_left", "user_id": str(login)}:
                    self._roster.remove_login(login)
                case {"type": "password_rotated", "password": str(password)}:
                    self._password = password
                    self.log_status("a kick changed the password; see /pw there")

    async def send(self, text: str, entry: Entry | None = None) -> None:
        lines = truncate_lines(wrap_lines(text, MAX_LINE_BYTES), self.get_max_lines(entry))
        # The prefix keeps any text from being read as a control frame or a command.
        token = self._encrypt_text("▸ " + "\n".join(lines))
        # The server echoes each message to its sender, which confirms delivery.
        receipt = self._receipts[token] = asyncio.Event()
        await self._socket.send(token)
        async with asyncio.timeout(60):
            await receipt.wait()

    async def _handle_frame(self, name: str, token: str) -> None:
        if receipt := self._receipts.pop(token, None):
            receipt.set()
        if name == self.options.nick:
            return
        try:
            text = self._fernet.decrypt(token).decode()
            frame = json.loads(text) if text.startswith('{"_') else None
        except (InvalidToken, ValueError, RecursionError):
            return
        member = self._roster.get_member(name)
        match frame:
            case None:
                if text.startswith(f"{name} (ai) "):
                    self._acl.record_agent(name)
                await self._handle_chat(member, text)
            case {"_sbx": "input", "b64": str(keys)}:
                with suppress(ValueError):
                    await self.run_in_order(member, self._forward_keys(member, b64decode(keys)))
            case {"_ai": _, "name": str(agent)}:
                self._acl.record_agent(agent)
            case {"_perm": "acl", "drivers": list(drivers)}:
                await self._apply_acl(member, {d for d in drivers if isinstance(d, str)})
                self._restart_publishing()
            # Stock clients obey these from anyone, so the room's state is published again.
            case {"_perm": _} | {"_sbx": "status"}:
                self._restart_publishing()

    async def _handle_chat(self, member: Member, text: str) -> None:
        if claim := re.fullmatch(r"!claim\s+(\S+)\s*", text, re.IGNORECASE):
            is_owner = self._roster.claim_ownership(member.name, claim[1])
            response = CommandResponse("You are the owner." if is_owner else "Refused: wrong code.")
            self.queue_response(member, response)
            return
        command, argument = parse_command(text) or ("", "")
        first_word, rest = [*argument.split(None, 1), "", ""][:2]
        if command == "ai" and first_word in self._roster.get_names():
            return
        # The client sends no frame when a member stops driving, but it cannot chat before that.
        if command not in ("drive", "release"):
            await self.room.release_control_if_held(member)
        argument = rest if first_word == self.options.nick else argument
        if command != "ai":
            await self.hear(member, text)
        elif argument.lower() == "confirm":
            approve = partial(self.room.approve_call, member)
            await self.run_in_order(member, run_operation(self.room, member, approve))
        else:
            await self.run_in_order(member, handle_command(self.room, member, "ai", argument))

    async def _forward_keys(self, member: Member, keys: bytes) -> CommandResponse | None:
        async def send_keys() -> None:
            if not self.room.state.driver and not self.room.state.input:
                # An earlier key may have acquired it meanwhile. `send_keys` refuses the rest.
                with suppress(RefusedError):
                    await self.room.acquire_control(member)
            # The client displays only this terminal.
            self.room.send_keys(member, keys, MAIN_TERMINAL)

        refusal = await run_operation(self.room, member, send_keys, rate_limited=False)
        # One refusal for each line, not for each key.
        return refusal if b"\r" in keys else None

    async def _apply_acl(self, member: Member, drivers: set[str]) -> None:
        try:
            self.room.require_permission(member, "owner", "change rights")
        except RefusedError as refusal:
            self._acl.record_forged_acl(drivers)
            self.queue_response(member, CommandResponse(str(refusal), refused=True))
            return
        if untrusted := self._acl.find_untrusted_names(drivers):
            notice = UNTRUSTED_NOTICE.format(format_list(sorted(untrusted)))
            self.queue_response(member, CommandResponse(notice))
        for operation in self._acl.plan_operations(member, drivers):
            await self.run_in_order(member, operation)

    def _restart_publishing(self, *, screen: bool = False) -> None:
        if self._status_task:
            self._status_task.cancel()
        self._status_task = self.spawn_task(self._publish_status())
        if screen:
            if self._screen_task:
                self._screen_task.cancel()
            self._screen_task = self.spawn_task(self._mirror_screen())

    async def _publish_status(self) -> None:
        sent_frames: list[dict[str, Any]] = []
        while True:
            frames = self._build_status_frames()
            if changed_frames := [frame for frame in frames if frame not in sent_frames]:
                sent_frames = frames
                for frame in changed_frames:
                    await self._send_control_frame(frame)
                continue
            try:
                async with asyncio.timeout(KEEPALIVE_SECONDS):
                    await self.room.wait_for_change()
            except TimeoutError:
                sent_frames.pop()

    def _build_status_frames(self) -> list[dict[str, Any]]:
        status, owner, nick = self.room.get_status(), self.options.owner, self.options.nick
        rows, cols = status.rows, status.cols
        drivers = self._acl.get_drivers()
        is_working = any(not task.is_paused for task in status.running_tasks)
        return [
            # With no `engine` or `name`, another agent finds nothing here to exec into.
            {"_sbx": "status", "state": "ready", "backend": "codriver", "rows": rows, "cols": cols},
            {"_perm": "acl", "owner": owner, "drivers": sorted(drivers), "sudoers": []},
            # This also tells clients that we are an AI, which `/grant ai` needs.
            {"_ai": "typing", "name": nick, "on": is_working},
        ]

    async def _mirror_screen(self) -> None:
        async with aclosing(self.room.follow_screen()) as screen:
            async for data in screen:
                if len(data) > SCREEN_BYTES:
                    tail = data[-SCREEN_BYTES:]
                    data = RESET.encode() + tail[tail.find(b"\n") + 1 :]
                for start in range(0, len(data), FRAME_BYTES):
                    chunk = b64encode(data[start : start + FRAME_BYTES]).decode()
                    await self._send_control_frame({"_sbx": "data", "b64": chunk})
                await asyncio.sleep(SCREEN_SECONDS)

    async def _send_control_frame(self, frame: dict[str, Any]) -> None:
        # Clients recognise a frame by its first bytes, with no space before the colon.
        await self._socket.send(self._encrypt_text(json.dumps(frame, separators=(",", ":"))))

    def _encrypt_text(self, text: str) -> str:
        return self._fernet.encrypt(text.encode()).decode()
