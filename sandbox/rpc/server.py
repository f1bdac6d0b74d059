"""The container's end of the RPC, on stdin and stdout. Standard library of Python 3.9 only."""

from __future__ import annotations

import asyncio
import json
import os
import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from codriver.sandbox.rpc import frames

Handler = Callable[..., Coroutine[Any, Any, Any]]


class IncomingRequest:
    def __init__(self, request_id: int, data: bytes = b"") -> None:
        self.request_id = request_id
        self.data = data
        # The chunks that the host sends with `feed`. An empty chunk ends the input.
        self.input_queue: asyncio.Queue[bytes] = asyncio.Queue(1)
        # Flow control: acquired for each output chunk, and released by the host's `more`.
        self.send_window = asyncio.Semaphore(frames.WINDOW_CHUNKS)
        self.cancelled = False

    def send_data(self, data: bytes, message: Any = None) -> None:
        sys.stdout.buffer.write(frames.encode_frame(self.request_id, message, data))
        sys.stdout.buffer.flush()

    def send_event(self, kind: str, value: Any) -> None:
        self.send_data(b"", [kind, value])


class RpcServer:
    """Dispatches each message by its verb, as `function(request, *arguments)`.

    A handler runs as a task, and its return value or exception is the response. A notification
    has no response. Both start in the order of their arrival.
    """

    def __init__(
        self, handlers: Mapping[str, Handler], notifications: Mapping[str, Callable[..., None]]
    ) -> None:
        self._handlers = {**handlers, "feed": self._enqueue_input}
        self._notifications = notifications
        self._decoder = frames.FrameDecoder()
        self._requests: dict[int, tuple[IncomingRequest, asyncio.Task[Any]]] = {}
        self._closed = asyncio.Event()

    async def serve_requests(self) -> None:
        """Returns when the host sends `quit` or closes stdin."""
        loop = asyncio.get_running_loop()
        loop.add_reader(0, self._read_frames)
        IncomingRequest(frames.SCREEN_ID).send_event("ready", None)
        await self._closed.wait()
        loop.remove_reader(0)

    def _read_frames(self) -> None:
        if not (received := os.read(0, frames.CHUNK_BYTES)):
            self._closed.set()
        for frame in self._decoder.feed(received):
            self._dispatch_message(frame.request_id, frame.data, *json.loads(frame.message))

    def _dispatch_message(self, request_id: int, data: bytes, verb: str, *arguments: Any) -> None:
        if verb in self._handlers:
            request = IncomingRequest(request_id, data)
            task = asyncio.create_task(self._handlers[verb](request, *arguments))
            self._requests[request_id] = request, task
            task.add_done_callback(lambda _: self._send_response(request_id))
        elif verb in self._notifications:
            request = IncomingRequest(request_id, data)
            asyncio.get_running_loop().call_soon(self._notifications[verb], request, *arguments)
        elif verb == "quit":
            self._closed.set()
        elif request_id in self._requests:
            request, task = self._requests[request_id]
            if verb == "more":
                request.send_window.release()
            elif verb == "cancel" and not request.cancelled:
                request.cancelled = task.cancel()

    def _send_response(self, request_id: int) -> None:
        request, task = self._requests.pop(request_id)
        if task.cancelled():
            request.send_event("result", {})
        elif error := task.exception():
            message = getattr(error, "strerror", None) or str(error) or repr(error)
            request.send_event("error", replace_surrogates(message))
        else:
            request.send_event("result", task.result())

    async def _enqueue_input(self, request: IncomingRequest, target_id: int) -> bool:
        """Returns False if request `target_id` ended before it accepted `request.data`."""
        if target_id not in self._requests:
            return False
        target, task = self._requests[target_id]
        put = asyncio.create_task(target.input_queue.put(request.data))
        await asyncio.wait([put, task], return_when=asyncio.FIRST_COMPLETED)
        return not put.cancel()


def replace_surrogates(text: str) -> str:
    """JSON cannot represent the bytes of a file name that is not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
