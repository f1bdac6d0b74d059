"""The tools of the `[[mcp]]` servers. The SDK is imported only if there is a server."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from codriver.bridge.harness.mcp_settings import McpServerSettings
from codriver.bridge.harness.tools.base import Tool
from codriver.errors import ServiceError
from codriver.extras import require_extra
from codriver.sandbox.session import AsyncSandbox

if TYPE_CHECKING:
    from codriver.bridge.harness.tools.mcp_connection import McpConnection


class McpClient:
    def __init__(
        self,
        servers: Sequence[McpServerSettings],
        sandbox: AsyncSandbox,
        report_error: Callable[[str], None],
    ) -> None:
        self._report_error = report_error
        self._connections: list[McpConnection] = []
        if servers:
            with require_extra("mcp"):
                from codriver.bridge.harness.tools import mcp_connection

            self._connections = [mcp_connection.McpConnection(it, sandbox) for it in servers]

    async def load_tools(self) -> list[type[Tool]]:
        """Reports a server that fails, and omits its tools. The next call tries it again."""
        tool_lists = await asyncio.gather(*map(self._load_server_tools, self._connections))
        return [tool for tools in tool_lists for tool in tools]

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self._connections))

    async def _load_server_tools(self, connection: "McpConnection") -> list[type[Tool]]:
        try:
            await connection.connect()
        except ServiceError as error:
            self._report_error(f"The MCP server {connection.settings.name} is unavailable: {error}")
            return []
        return connection.tools
