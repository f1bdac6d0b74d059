"""The wire format that multiplexes requests over one byte stream. No I/O.

A frame has a request id, and holds a JSON message, raw data or both. Output is length-prefixed
data, so nothing that a command prints can be parsed as a message.
"""

from __future__ import annotations

import json
import struct
from typing import Any, NamedTuple

# The id of the frames that belong to no request.
SCREEN_ID = 0
CHUNK_BYTES = 1 << 19
MAX_FRAME_BYTES = 16 << 20
# A stream sends this many chunks ahead of its reader.
WINDOW_CHUNKS = 8

_HEADER = struct.Struct("!III")


class Frame(NamedTuple):
    request_id: int
    message: bytes
    data: bytes


def encode_frame(request_id: int, message: Any = None, data: bytes = b"") -> bytes:
    text = b"" if message is None else json.dumps(message).encode()
    return b"".join((_HEADER.pack(request_id, len(text), len(data)), text, data))


class FrameDecoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, received: bytes) -> list[Frame]:
        """Raises ValueError for a frame that is too large."""
        buffer, frames = self._buffer, []
        buffer += received
        while len(buffer) >= _HEADER.size:
            request_id, message_size, data_size = _HEADER.unpack_from(buffer)
            data_start = _HEADER.size + message_size
            end = data_start + data_size
            if end > MAX_FRAME_BYTES:
                raise ValueError(f"frame is {end} bytes; the maximum is {MAX_FRAME_BYTES}")
            if end > len(buffer):
                break
            with memoryview(buffer) as view:
                message, data = bytes(view[_HEADER.size : data_start]), bytes(view[data_start:end])
            frames.append(Frame(request_id, message, data))
            del buffer[:end]
        return frames
