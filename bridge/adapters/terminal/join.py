"""`codriver join`: a room on a server, through the same API as the page."""

import asyncio
import re
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

import httpx
import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from codriver.bridge.adapters.terminal.console import Console
from codriver.bridge.adapters.terminal.pipe import run_script
from codriver.bridge.adapters.terminal.prompt import ChatPrompt
from codriver.bridge.adapters.terminal.raw_terminal import attach_terminal
from codriver.bridge.adapters.web import frames
from codriver.bridge.change_notifier import ChangeNotifier
from codriver.bridge.concurrency import run_until_first_completes
from codriver.bridge.room.commands import CommandResponse, get_command_name
from codriver.bridge.room.events import DriveEnded, DriveStarted, Entry, Member
from codriver.bridge.room.status import RoomStatus
from codriver.bridge.views.text import format_status
from codriver.errors import ServiceError, UsageError

RECENT_ENTRIES = 40
RETRY_SECONDS = 1


async def join_room(link: str) -> None:
    parts = re.fullmatch(r"(https?://[^\s/#?]+[^\s#?]*?)/?#([\w-]+)", link.strip(), re.ASCII)
    if not parts:
        raise UsageError("give the whole link, in quotes: codriver join 'http://HOST:PORT/#TOKEN'")
    base_url, token = parts[1] + "/", parts[2]
    headers = {"Authorization": f"Bearer {token}"}
    # No proxy from the environment: it would see the token.
    async with httpx.AsyncClient(
        headers=headers, verify=ssl.create_default_context(), trust_env=False, timeout=None
    ) as http:
        await RemoteClient(base_url, token, http).run()


class RemoteClient:
    def __init__(self, base_url: str, token: str, http: httpx.AsyncClient) -> None:
        self._base_url, self._token, self._http = base_url, token, http
        self._console = Console()
        self._prompt = ChatPrompt(
            self._handle_line, lambda keys: self._outbox.put_nowait(keys), self._submit_masked
        )
        self._is_interactive = sys.stdin.isatty()
        self._seq: int | None = None
        self._driven_terminal: str | None = None
        self._state_changed = ChangeNotifier()
        self._outbox: asyncio.Queue[frames.ClientFrame | bytes] = asyncio.Queue()
        self._screen: asyncio.Queue[bytes] | None = None

    async def run(self) -> None:
        await run_until_first_completes(self._stay_connected(), self._read_input())

    async def _read_input(self) -> None:
        await self._wait_until(lambda: self._seq is not None)
        if self._is_interactive:
            await self._prompt.run()
        else:
            await run_script(
                self._send_message, self._wait_until_idle, self._get_status, self._console
            )

    @property
    def _driving(self) -> bool:
        return self._driven_terminal is not None

    async def _get_status(self) -> RoomStatus:
        return msgspec.json.decode(await self._request_api("GET", "status"), type=RoomStatus)

    async def _wait_until_idle(self) -> None:
        progress = frames.Progress(settled=False, seq=0)
        while not progress.settled:
            body = await self._request_api("GET", "progress")
            progress = msgspec.json.decode(body, type=frames.Progress)
        await self._wait_until(lambda: (self._seq or 0) >= progress.seq)

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._state_changed.wait()

    async def _send_message(self, line: str) -> CommandResponse:
        return await self._post_json("say", {"text": line})

    async def _post_json(self, path: str, body: object) -> CommandResponse:
        return msgspec.json.decode(
            await self._request_api("POST", path, body), type=CommandResponse
        )

    async def _handle_line(self, line: str) -> CommandResponse:
        is_drive_command, response = get_command_name(line) == "drive", CommandResponse("")
        # A member who took the keyboard in another window continues here.
        if not (is_drive_command and self._driving):
            response = await self._post_and_print("say", {"text": line})
        if is_drive_command and not response.refused:
            await self._drive_terminal()
        return response

    async def _submit_masked(self, prompt_id: str, value: str) -> CommandResponse:
        return await self._post_and_print("masked", {"id": prompt_id, "value": value})

    async def _post_and_print(self, path: str, body: object) -> CommandResponse:
        try:
            response = await self._post_json(path, body)
        except ServiceError as error:
            response = CommandResponse(str(error), refused=True)
        self._console.print_response(response)
        return response

    async def _drive_terminal(self) -> None:
        async def follow_screen() -> AsyncIterator[bytes]:
            while True:
                yield await inbox.get()

        # The reply to /drive may arrive before its DriveStarted entry.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wait_until(lambda: self._driving), 10)
        inbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._screen = inbox
        send = self._outbox.put_nowait
        send(frames.Watch(terminal=self._driven_terminal))
        try:
            with self._console.hold_output():
                await run_until_first_completes(
                    attach_terminal(
                        follow_screen(), send, lambda rows, cols: send(frames.Resize(rows, cols))
                    ),
                    self._wait_until(lambda: not self._driving),
                )
            self._prompt.end_drive(control_lost=not self._driving)
        finally:
            self._screen = None
            send(frames.Watch(on=False))
            if self._driving:
                with suppress(ServiceError):
                    await self._send_message("/release")

    async def _request_api(self, method: str, path: str, body: object = None) -> bytes:
        try:
            response = await self._http.request(method, f"{self._base_url}api/{path}", json=body)
        except httpx.HTTPError as error:
            raise ServiceError(f"cannot reach {self._base_url}: {error}. Try again.") from None
        if response.is_error:
            raise ServiceError(response.text)
        return response.content

    async def _stay_connected(self) -> None:
        url, has_reported = f"ws{self._base_url[4:]}api/socket", False
        while True:
            try:
                async with connect(url, max_size=None, proxy=None) as socket:
                    hello = frames.Hello(self._token, self._seq)
                    await socket.send(msgspec.json.encode(hello), text=True)
                    has_reported = False
                    await run_until_first_completes(
                        self._receive_frames(socket), self._send_frames(socket)
                    )
            except (OSError, ValueError, WebSocketException) as error:
                closed = error.rcvd if isinstance(error, ConnectionClosed) else None
                if closed and closed.code == frames.LINK_REFUSED:
                    raise UsageError(closed.reason) from None
                if self._seq is None or not self._is_interactive:
                    raise ServiceError(
                        f"cannot reach the room at {self._base_url}: {error}. Check that its "
                        "server runs; name a private certificate in SSL_CERT_FILE."
                    ) from None
            if not has_reported:
                self._console.print_error("The connection is lost. Trying again.")
            self._driven_terminal, self._outbox, has_reported = None, asyncio.Queue(), True
            self._prompt.set_input_request(None)
            self._state_changed.notify_all()
            await asyncio.sleep(RETRY_SECONDS)

    async def _send_frames(self, socket: ClientConnection) -> None:
        while True:
            frame = await self._outbox.get()
            if isinstance(frame, bytes):
                await socket.send(frame)
            else:
                await socket.send(msgspec.json.encode(frame), text=True)

    async def _receive_frames(self, socket: ClientConnection) -> None:
        welcome = msgspec.json.decode(await socket.recv(), type=frames.Welcome)
        own_member, status = welcome.member, welcome.status
        for entry in welcome.page.entries[-RECENT_ENTRIES:] if welcome.page else []:
            self._print_entry(entry)
        driven_names = (it.name for it in status.terminals if it.driver == own_member)
        self._driven_terminal = next(driven_names, None)
        self._update_input_request(status, own_member)
        if status.approval or status.questions:
            self._console.print_text(format_status(status))
        self._console.print_text(
            f"You are {own_member.name} in {status.room}. /help lists the commands."
        )
        while True:
            self._state_changed.notify_all()
            data = await socket.recv()
            if isinstance(data, bytes):
                if self._screen:
                    self._screen.put_nowait(data)
                continue
            match msgspec.json.decode(data, type=frames.ServerFrame):
                case frames.Happened(entry):
                    self._print_entry(entry)
                    match entry.event:
                        case DriveStarted(driver, terminal) if driver == own_member:
                            self._driven_terminal = terminal
                        case DriveEnded(terminal=terminal) if terminal == self._driven_terminal:
                            self._driven_terminal = None
                case frames.Changed(status):
                    self._update_input_request(status, own_member)
                case frames.Refusal(text):
                    self._console.print_error(text)

    def _print_entry(self, entry: Entry) -> None:
        self._seq = entry.seq or self._seq
        self._console.print_entry(entry)

    def _update_input_request(self, status: RoomStatus, own_member: Member) -> None:
        """A password prompt takes the keys of all who may answer; others, the requester's."""
        is_requester = any(task.by.id == own_member.id for task in status.running_tasks)
        may_answer = any(member.id == own_member.id and member.granted for member in status.members)
        takes_keys = may_answer and status.input and (is_requester or status.input.secret)
        self._prompt.set_input_request(status.input if takes_keys else None)
