"""An MCP transport to a server process inside the sandbox, over its standard streams."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
from mcp import types
from mcp.shared.message import SessionMessage

from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.session import AsyncSandbox

MAX_MESSAGE_BYTES = 16 << 20


@asynccontextmanager
async def open_sandbox_transport(sandbox: AsyncSandbox, argv: Sequence[str]) -> AsyncIterator[Any]:
    """Raises SandboxError, in an exception group, when the process exits."""
    incoming_writer, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, outgoing_reader = anyio.create_memory_object_stream[SessionMessage]()

    async def encode_messages() -> AsyncIterator[bytes]:
        async for item in outgoing_reader:
            yield item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"

    async def decode_messages() -> None:
        buffer = bytearray()
        async for chunk in sandbox.stream_process(argv, stdin=encode_messages()):
            buffer += chunk
            if len(buffer) > MAX_MESSAGE_BYTES:
                raise SandboxError(f"it sent a message of over {MAX_MESSAGE_BYTES:,} bytes")
            if b"\n" not in chunk:
                continue
            *lines, buffer = buffer.split(b"\n")
            for line in lines:
                try:
                    message = types.jsonrpc_message_adapter.validate_json(line, by_name=False)
                except ValueError:
                    # Some servers print a banner on stdout.
                    continue
                await incoming_writer.send(SessionMessage(message))
        raise SandboxError("its process exited")

    with incoming_writer, incoming, outgoing, outgoing_reader:
        async with anyio.create_task_group() as group:
            group.start_soon(decode_messages)
            yield incoming, outgoing
            group.cancel_scope.cancel()
