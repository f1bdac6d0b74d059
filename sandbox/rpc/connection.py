"""The host side of the RPC, for the sandbox and its firewall sidecar. Replies are untrusted."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import msgspec

from codriver.sandbox.protocol import SandboxError, SandboxLost
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.rpc import frames
from codriver.sandbox.rpc.stream import ByteStream

T = TypeVar("T")

CANCEL_TIMEOUT_SECONDS = 20
QUIT_TIMEOUT_SECONDS = 5
LOST_MESSAGE = (
    "the sandbox was killed, removed or ran out of memory; the next command gets a working one"
)

_MESSAGE_DECODER = msgspec.json.Decoder(tuple[str, Any])


class RemoteError(SandboxError):
    """The agent answered a request with an error."""


class PendingRequest:
    """`on_data` and `on_event` run as frames arrive. If one raises, the request fails."""

    def __init__(
        self,
        connection: "AgentConnection",
        request_id: int,
        on_data: Callable[[bytes], None] | None,
        on_event: Callable[[Any], None] | None,
    ) -> None:
        self.connection, self.request_id = connection, request_id
        self.on_data, self.on_event = on_data, on_event
        self._loop = asyncio.get_running_loop()
        self.completion: asyncio.Future[Any] = self._loop.create_future()
        self.error: Exception | None = None
        self._abort_timer: asyncio.TimerHandle | None = None
        self._cancel_timer: asyncio.TimerHandle | None = None

    @property
    def cancelled(self) -> bool:
        return self._abort_timer is not None

    def send_message(self, verb: str, *arguments: Any, data: bytes = b"") -> None:
        self.connection.send_message(self.request_id, [verb, *arguments], data)

    def set_timeout(self, seconds: float) -> None:
        if not self.completion.done():
            self._cancel_timer = self._loop.call_later(seconds, self.cancel)

    def clear_timeout(self) -> float | None:
        """Returns the seconds that remained, or None if no timeout was set."""
        timer, self._cancel_timer = self._cancel_timer, None
        if timer is None:
            return None
        timer.cancel()
        return timer.when() - self._loop.time()

    def cancel(self) -> None:
        """The agent cleans up and then answers. If it does not, the connection is aborted."""
        if not (self.completion.done() or self.cancelled):
            self.send_message("cancel")
            self._abort_timer = self._loop.call_later(CANCEL_TIMEOUT_SECONDS, self.connection.abort)

    def set_outcome(self, value: Any, error: Exception | None = None) -> None:
        self.error = self.error or error
        self.completion.set_result(value)
        self.clear_timeout()
        if self._abort_timer:
            self._abort_timer.cancel()

    async def wait_for_result(self, result_type: type[T]) -> T:
        try:
            value = await asyncio.shield(self.completion)
        finally:
            await self.close()
        if self.error:
            raise self.error
        try:
            return msgspec.convert(value, result_type)
        except msgspec.ValidationError as error:
            raise SandboxError(f"the sandbox sent an invalid result: {error}") from None

    async def close(self) -> None:
        self.cancel()
        await asyncio.shield(self.completion)

    async def send_input(self, chunks: AsyncIterable[bytes]) -> None:
        """Streams `chunks` to the request, one frame ahead of the agent's acknowledgements."""
        previous = None
        async for chunk in chunks:
            for start in range(0, len(chunk), frames.CHUNK_BYTES):
                data = chunk[start : start + frames.CHUNK_BYTES]
                current = self.connection.send_request("feed", self.request_id, data=data)
                if previous and not await asyncio.shield(previous.completion):
                    return
                previous = current
        if previous:
            await asyncio.shield(previous.completion)
        self.connection.send_request("feed", self.request_id)


class AgentConnection:
    def __init__(self, stream: ByteStream, lost_message: str) -> None:
        self._stream, self._lost_message = stream, lost_message
        self._decoder = frames.FrameDecoder()
        self._requests: dict[int, PendingRequest] = {}
        self._request_ids = itertools.count(frames.SCREEN_ID + 1)
        self._ready, self._closed = asyncio.Event(), asyncio.Event()
        self.redactor = Redactor()
        self.is_alive = False

    @classmethod
    async def open(
        cls, stream: ByteStream, bundle: bytes, lost_message: str = LOST_MESSAGE
    ) -> Self:
        """Sends the agent's code in `bundle`, and waits until the agent reports ready."""
        connection = cls(stream, lost_message)
        await stream.open(connection._handle_data, connection.abort)
        stream.write(bundle)
        await connection._ready.wait()
        if not connection.is_alive:
            raise stream.build_error()
        return connection

    def send_request(
        self,
        verb: str,
        *arguments: Any,
        data: bytes = b"",
        on_data: Callable[[bytes], None] | None = None,
        on_event: Callable[[Any], None] | None = None,
    ) -> PendingRequest:
        request = PendingRequest(self, next(self._request_ids), on_data, on_event)
        if self.is_alive:
            self._requests[request.request_id] = request
            request.send_message(verb, *arguments, data=data)
        else:
            request.set_outcome(None, SandboxLost(self._lost_message))
        return request

    def send_message(self, request_id: int, message: list[Any], data: bytes = b"") -> None:
        if self.is_alive:
            self._stream.write(frames.encode_frame(request_id, message, data))

    @contextmanager
    def pause_timeouts(self) -> Iterator[None]:
        """Affects only the requests that are already in progress."""
        remaining = [(request, request.clear_timeout()) for request in self._requests.values()]
        try:
            yield
        finally:
            for request, seconds in remaining:
                if seconds is not None:
                    request.set_timeout(seconds)

    async def close(self) -> bool:
        """Asks the agent to exit, which stops the container. Returns whether it exited cleanly."""
        if self.is_alive:
            self.send_message(frames.SCREEN_ID, ["quit"])
            timer = asyncio.get_running_loop().call_later(QUIT_TIMEOUT_SECONDS, self.abort)
            await self._closed.wait()
            timer.cancel()
        return self._stream.exit_code == 0

    def abort(self) -> None:
        self.is_alive = False
        self._stream.close()
        while self._requests:
            self._requests.popitem()[1].set_outcome(None, SandboxLost(self._lost_message))
        self._ready.set()
        self._closed.set()

    def _handle_data(self, data: bytes) -> None:
        try:
            for frame in self._decoder.feed(data):
                self._handle_frame(frame)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            self.abort()

    def _handle_frame(self, frame: frames.Frame) -> None:
        kind, value = _MESSAGE_DECODER.decode(frame.message) if frame.message else ("data", None)
        if kind == "ready" and not self._ready.is_set():
            self.is_alive = True
            self._ready.set()
        elif frame.request_id not in self._requests:
            raise ValueError(f"request id {frame.request_id} is not pending")
        elif kind == "result":
            self._requests.pop(frame.request_id).set_outcome(value)
        elif kind == "error":
            self._requests.pop(frame.request_id).set_outcome(None, RemoteError(str(value)[:500]))
        else:
            request = self._requests[frame.request_id]
            try:
                if frame.message and request.on_event:
                    request.on_event(value)
                elif not frame.message and request.on_data:
                    request.on_data(frame.data)
            except Exception as error:
                request.error, request.on_data, request.on_event = error, None, None
                request.cancel()


Connect = Callable[[ByteStream], Awaitable[AgentConnection]]


async def iterate_once(data: bytes) -> AsyncIterator[bytes]:
    yield data
