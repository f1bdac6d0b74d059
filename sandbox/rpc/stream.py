"""The transport that a backend provides for the RPC."""

from collections.abc import Callable
from typing import Protocol

from codriver.sandbox.protocol import SandboxError


class ByteStream(Protocol):
    """The stdin and stdout of a container's first process."""

    @property
    def exit_code(self) -> int | None: ...

    async def open(self, on_data: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        """Starts the container."""

    def write(self, data: bytes) -> None:
        """Discards `data` if the stream is closed."""

    def close(self) -> None: ...

    def build_error(self) -> SandboxError:
        """Describes why the stream closed."""
