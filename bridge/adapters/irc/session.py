"""One connection to an IRC server: registration, joining and keepalive."""

import asyncio
import base64
import re
import time

from irctokens.line import Line, build, tokenise

from codriver.bridge.adapters.irc.roster import Roster, get_sender, get_tag
from codriver.errors import UsageError

SASL_CHUNK_BYTES = 400
PING_INTERVAL_SECONDS = 60
REQUESTED_CAPABILITIES = {"account-tag", "batch", "server-time", "draft/chathistory", "sasl"}
NICK_IN_USE = ("433", "436", "437")
SASL_FAILED = ("902", "904", "905", "906")
REGISTRATION_DENIED = ("432", "464", "465")
# Servers differ in the error numerics that refuse a JOIN, but all name the channel in them.
ERROR_NUMERIC = re.compile(r"[459]\d\d")
# A mode change ends the wait earlier.
MUTED_RETRY_SECONDS = 60


class Session:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, nick: str
    ) -> None:
        self._reader, self._writer, self.nick = reader, writer, nick
        self.roster = Roster()
        # By the server's clock.
        self.join_time = ""
        self._pong = asyncio.Event()
        # How many messages the channel has rejected, and when to send to it again.
        self.rejected_count, self._muted_until = 0, 0.0

    @property
    def is_muted(self) -> bool:
        return time.monotonic() < self._muted_until

    async def register_connection(self, account: str, password: str) -> None:
        self.send_command("CAP", "LS", "302")
        self.send_command("NICK", self.nick)
        self.send_command("USER", "codriver", "0", "*", "codriver")
        offered: set[str] = set()
        while (line := await self._read_until("CAP", "001")).command == "CAP":
            offered |= {cap.partition("=")[0] for cap in line.params[-1].split()}
            if line.params[2] != "*":
                break
        if "account-tag" not in offered:
            raise UsageError("the server lacks account-tag, so the owner cannot be recognised")
        if password and "sasl" not in offered:
            raise ConnectionError("the server offers no SASL; its services may be down")
        self.send_command("CAP", "REQ", " ".join(offered & REQUESTED_CAPABILITIES))
        if password:
            self.send_command("AUTHENTICATE", "PLAIN")
            await self._read_until("AUTHENTICATE")
            login = f"\0{account}\0{password}"
            credentials = base64.b64encode(login.encode()).decode()
            for start in range(0, len(credentials) + 1, SASL_CHUNK_BYTES):
                self.send_command(
                    "AUTHENTICATE", credentials[start : start + SASL_CHUNK_BYTES] or "+"
                )
            await self._read_until("903")
        self.send_command("CAP", "END")
        self.nick = (await self._read_until("001")).params[0]

    async def join_channel(self, channel: str) -> None:
        self.send_command("JOIN", channel)
        while (line := await self.read_line()).command != "366":
            names_channel = any(self.roster.is_same_name(it, channel) for it in line.params[1:2])
            if ERROR_NUMERIC.fullmatch(line.command) and names_channel:
                raise UsageError(f"the server says: {' '.join(line.params[1:])}")
        # WHO returns the accounts. Any replayed history arrives before the end of its reply.
        self.send_command("WHO", channel, "%na")
        await self._read_until("315")

    async def wait_for_receipt(self) -> None:
        """The server replies in order, so a PONG confirms all earlier commands."""
        self._pong.clear()
        self.send_command("PING", "receipt")
        await self._pong.wait()

    def send_command(self, command: str, *params: str) -> None:
        self._writer.write(f"{build(command, list(params)).format()}\r\n".encode())

    async def read_line(self) -> Line:
        ping_timer = asyncio.get_running_loop().call_later(
            PING_INTERVAL_SECONDS, self.send_command, "PING", "alive"
        )
        try:
            async with asyncio.timeout(2 * PING_INTERVAL_SECONDS):
                while (raw := await self._reader.readline()).isspace():
                    pass
        finally:
            ping_timer.cancel()
        if not raw:
            raise ConnectionError("the server closed the connection")
        line = tokenise(raw)
        self.roster.apply_line(line)
        self._handle_line(line)
        return line

    async def _read_until(self, *commands: str) -> Line:
        while (line := await self.read_line()).command not in commands:
            if line.command in NICK_IN_USE:
                self.nick += "_"
                self.send_command("NICK", self.nick)
            elif line.command in SASL_FAILED:
                raise UsageError(f"{line.params[-1]}; check the account and the password")
            elif line.command in REGISTRATION_DENIED:
                raise UsageError(f"the server says: {' '.join(line.params[1:])}")
        return line

    def _handle_line(self, line: Line) -> None:
        is_own = self.roster.is_same_name(get_sender(line), self.nick)
        match line.command, line.params:
            case "PING", params:
                self.send_command("PONG", *params)
            case "PONG", [*_, "receipt"]:
                self._pong.set()
            case "JOIN", _ if is_own:
                self.join_time = get_tag(line, "time") or ""
            case "NICK", [new_nick, *_] if is_own:
                self.nick = new_nick
            case "ERROR", [*_, reason]:
                raise ConnectionError(reason)
            case "404", _:
                self.rejected_count += 1
                self._muted_until = time.monotonic() + MUTED_RETRY_SECONDS
            case "MODE", _:
                self._muted_until = 0
            case "KICK", [_, kicked, *_] if self.roster.is_same_name(kicked, self.nick):
                raise ConnectionError(f"kicked by {get_sender(line)}")
