"""Recent terminal output in one shared buffer, so that a slow viewer uses no memory."""

from collections.abc import AsyncGenerator, Callable

from codriver.bridge.change_notifier import ChangeNotifier
from codriver.sandbox.output import TerminalRedactionStream
from codriver.sandbox.redaction import Redactor

TAIL_BYTES = 256 * 1024
RESET = b"\x1bc"
# A full-screen program sends these once, so a replay of the tail may not contain them.
ENTER_FULL_SCREEN, LEAVE_FULL_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"
CURSOR_HOME = b"\x1b[H"


class ScreenBuffer:
    def __init__(self, ask_for_redraw: Callable[[], None]) -> None:
        self._request_redraw = ask_for_redraw
        self._tail = bytearray()
        self._dropped_bytes = 0
        self._is_full_screen = self._is_closed = False
        self._changed = ChangeNotifier()

    def append_output(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > 2 * TAIL_BYTES:
            self._drop_head()
        self._changed.notify_all()

    def redact_buffer(self, redactor: Redactor) -> None:
        """Rewrites the buffer, and resets every viewer."""
        stream = TerminalRedactionStream(redactor)
        self._dropped_bytes += len(self._tail) + 1
        self._tail = bytearray(stream.feed(bytes(self._tail)) + stream.flush())
        self._changed.notify_all()

    def close(self) -> None:
        """Ends each viewer's stream."""
        self._is_closed = True
        self._changed.notify_all()

    async def follow_output(self) -> AsyncGenerator[bytes, None]:
        """Yield the buffer, then new output. A viewer that falls behind gets a terminal reset."""
        sent_offset = -1
        while True:
            end = self._dropped_bytes + len(self._tail)
            if sent_offset == end:
                if self._is_closed:
                    return
                await self._changed.wait()
                continue
            if sent_offset < self._dropped_bytes:
                data = RESET + (ENTER_FULL_SCREEN if self._is_full_screen else b"") + self._tail
            else:
                data = bytes(self._tail[sent_offset - self._dropped_bytes :])
            sent_offset = end
            yield data

    def _drop_head(self) -> None:
        drop_count = len(self._tail) - TAIL_BYTES
        # A line start is never inside an escape sequence or a multi-byte character.
        drop_count = self._tail.find(b"\n", drop_count, drop_count + 4096) + 1 or drop_count
        enter_index = self._tail.rfind(ENTER_FULL_SCREEN, 0, drop_count)
        leave_index = self._tail.rfind(LEAVE_FULL_SCREEN, 0, drop_count)
        if enter_index != leave_index:
            self._is_full_screen = enter_index > leave_index
        del self._tail[:drop_count]
        self._dropped_bytes += drop_count
        # Such programs draw only what changed, and a new viewer needs the rest in the tail too.
        if self._is_full_screen or CURSOR_HOME in self._tail:
            self._request_redraw()
