"""The WebSocket endpoint: sends entries, status and screen output, and receives keys."""

import asyncio
from contextlib import aclosing, suppress

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from codriver.bridge.adapters.web import api, frames
from codriver.bridge.concurrency import run_until_first_completes
from codriver.bridge.room.commands import COMMANDS
from codriver.bridge.room.events import Member
from codriver.bridge.room.room import Room
from codriver.bridge.room.status import RoomStatus
from codriver.bridge.token_bucket import TokenBucket
from codriver.bridge.views.event_view import EventView, build_event_view
from codriver.errors import CodriverError
from codriver.sandbox.protocol import MAIN_TERMINAL

HELLO_TIMEOUT_SECONDS = 10
# A client that is further behind receives the latest page instead.
MAX_REPLAYED_ENTRIES = 5000
# Rate limits coalesce small writes and skip bursts, which bounds the cost of each viewer.
FRAME_INTERVAL_SECONDS = 0.02
SCREEN_BYTES_PER_SECOND = 1 << 20


async def handle_connection(socket: WebSocket) -> None:
    await socket.accept()
    try:
        async with asyncio.timeout(HELLO_TIMEOUT_SECONDS):
            hello = msgspec.json.decode(await _receive_frame(socket), type=frames.Hello)
        if identity := api.authenticate_token(socket, hello.token):
            await ClientSession(socket, *identity, hello).serve_until_revoked()
        code, reason = frames.LINK_REFUSED, api.INVALID_LINK_MESSAGE
    except TimeoutError:
        code, reason = frames.BAD_FRAME, "The first frame must be a hello."
    except (msgspec.DecodeError, RecursionError) as error:
        # A close frame's reason is limited to 123 bytes.
        code, reason = frames.BAD_FRAME, f"Bad frame: {ascii(str(error))[1:-1]}"[:120]
    except WebSocketDisconnect:
        return
    with suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
        await asyncio.wait_for(socket.close(code, reason), 1)


class ClientSession:
    def __init__(self, socket: WebSocket, room: Room, member: Member, hello: frames.Hello) -> None:
        self._socket, self._room, self._member, self._hello = socket, room, member, hello
        self._screen_task: asyncio.Task[None] | None = None
        self._terminal: str | None = None

    async def serve_until_revoked(self) -> None:
        room, after, page = self._room, self._hello.after, None
        if after is None or not 0 <= room.state.seq - after <= MAX_REPLAYED_ENTRIES:
            after, page = room.state.seq, api.read_history_page(room)
        with room.track_presence(self._member):
            status = room.get_status()
            view, views = _build_approval_views(status)
            outputs = self._socket.app.state.live_outputs[room].get_tails()
            welcome = frames.Welcome(self._member, COMMANDS, status, page, view, views, outputs)
            await self._send_frame(welcome)
            try:
                await run_until_first_completes(
                    room.wait_until_removed(self._member),
                    self._send_entries(after),
                    self._send_status(status),
                    self._handle_client_frames(),
                )
            finally:
                self._set_screen_streaming(False)

    async def _send_entries(self, after: int) -> None:
        async with aclosing(self._room.follow_entries(after)) as entries:
            async for entry in entries:
                await self._send_frame(frames.Happened(frames.ViewedEntry.from_entry(entry)))

    async def _send_status(self, sent_status: RoomStatus) -> None:
        while True:
            if (status := self._room.get_status()) == sent_status:
                await self._room.wait_for_change()
                continue
            sent_status = status
            await self._send_frame(frames.Changed(status, *_build_approval_views(status)))
            await asyncio.sleep(FRAME_INTERVAL_SECONDS)

    async def _send_screen(self, terminal: str) -> None:
        with suppress(WebSocketDisconnect):
            try:
                await self._stream_screen(terminal)
            except CodriverError as error:
                await self._send_frame(frames.Refusal(str(error)))

    async def _stream_screen(self, terminal: str) -> None:
        bandwidth = TokenBucket(0, SCREEN_BYTES_PER_SECOND)
        async with aclosing(self._room.follow_screen(terminal)) as screen:
            await self._send_frame(await anext(screen, b""))
            async for data in screen:
                await self._send_frame(data)
                is_driver = self._room.state.drivers.get(terminal) == self._member
                delay = 0 if is_driver else FRAME_INTERVAL_SECONDS
                await asyncio.sleep(delay + bandwidth.reserve_tokens(len(data)))

    def _set_screen_streaming(self, is_enabled: bool) -> None:
        if self._screen_task:
            self._screen_task.cancel()
        if is_enabled:
            terminal = self._terminal or MAIN_TERMINAL
            self._screen_task = asyncio.create_task(self._send_screen(terminal))

    async def _handle_client_frames(self) -> None:
        while True:
            data = await _receive_frame(self._socket)
            try:
                if isinstance(data, bytes):
                    self._room.send_keys(self._member, data, self._terminal)
                    continue
                match msgspec.json.decode(data, type=frames.ClientFrame):
                    case frames.Watch(is_enabled, terminal):
                        self._terminal = terminal
                        self._set_screen_streaming(is_enabled)
                    case frames.Keys(terminal, text):
                        self._room.send_keys(self._member, text.encode(), terminal)
                    case frames.Resize(rows, cols):
                        self._room.resize_terminal(self._member, rows, cols, self._terminal)
                    case frames.Ping():
                        await self._send_frame(frames.Pong())
            except CodriverError as error:
                await self._send_frame(frames.Refusal(str(error)))
            # Only keys are exempt from this delay, so that a client cannot starve the others.
            await asyncio.sleep(FRAME_INTERVAL_SECONDS)

    async def _send_frame(self, frame: frames.ServerFrame | bytes) -> None:
        try:
            if isinstance(frame, bytes):
                await self._socket.send_bytes(frame)
            else:
                await self._socket.send_text(msgspec.json.encode(frame).decode())
        except RuntimeError:
            # starlette and uvicorn raise this once another task has seen the socket close.
            raise WebSocketDisconnect from None


def _build_approval_views(status: RoomStatus) -> tuple[EventView | None, dict[int, EventView]]:
    """Return the view of the first request, and the views of all requests by number."""
    views = {a.number: view for a in status.approvals if (view := build_event_view(a))}
    return next(iter(views.values()), None), views


async def _receive_frame(socket: WebSocket) -> str | bytes:
    message = await socket.receive()
    if message["type"] == "websocket.disconnect":
        raise WebSocketDisconnect
    data: str | bytes = message.get("text") or message.get("bytes") or ""
    return data
