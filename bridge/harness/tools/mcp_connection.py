"""A connection to one MCP server, and its tools as `Tool` classes. It needs the `mcp` extra."""

import asyncio
import os
import re
from importlib.metadata import version
from typing import Any, ClassVar, Self, TypeVar

import msgspec
from mcp import Client, MCPError, types
from mcp.client.oauth import BearerAuth

from codriver.bridge.harness.mcp_settings import McpServerSettings
from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools.base import MAX_STEP_OUTPUT, Tool, ToolContext
from codriver.bridge.harness.tools.failures import build_tool_failure
from codriver.bridge.harness.tools.mcp_transport import open_sandbox_transport
from codriver.bridge.models.protocol import ToolDefinition
from codriver.errors import ServiceError
from codriver.prompts import render_prompt
from codriver.sandbox.output import printable, truncate_middle
from codriver.sandbox.session import AsyncSandbox

CONNECT_TIMEOUT_SECONDS = 60
CLOSE_TIMEOUT_SECONDS = 5
MAX_TOOL_COUNT = 100
MAX_TOOL_NAME_LENGTH = 64
MAX_DESCRIPTION_LENGTH = 2000
MAX_SCHEMA_BYTES = 32_000

Result = TypeVar("Result")


class McpError(ServiceError):
    """An MCP server cannot be reached, or its tools cannot be offered."""


class McpConnection:
    """Connects on first use, and again after the server has exited."""

    def __init__(self, settings: McpServerSettings, sandbox: AsyncSandbox) -> None:
        self.settings, self._sandbox = settings, sandbox
        self.tools: list[type[Tool]] = []
        self._client: asyncio.Future[Client] = asyncio.Future()
        # The SDK's cancel scopes must be entered and exited in one task. It returns its error.
        self._task: asyncio.Task[str] | None = None

    async def connect(self) -> Client:
        if not self._task or self._task.done():
            self._client = asyncio.Future()
            self._task = asyncio.create_task(self._hold_connection())
        return await self._wait_while_connected(self._client)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        call = asyncio.ensure_future((await self.connect()).call_tool(name, arguments))
        try:
            return await self._wait_while_connected(call)
        except MCPError as error:
            if error.code == types.CONNECTION_CLOSED:
                # The connection's own error has the cause, such as the process's stderr.
                async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                    await self._wait_while_connected(asyncio.Future())
            elif self.settings.url and error.code == types.INVALID_REQUEST:
                # A restarted server rejects the old session.
                await self.close()
            raise
        finally:
            call.cancel()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _wait_while_connected(self, future: asyncio.Future[Result]) -> Result:
        task = self._task
        assert task
        futures: list[asyncio.Future[Any]] = [future, task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not future.done():
            raise McpError(task.result())
        return future.result()

    async def _hold_connection(self) -> str:
        try:
            async with (
                asyncio.timeout(CONNECT_TIMEOUT_SECONDS) as deadline,
                self._create_client() as client,
            ):
                self.tools = await self._list_tools(client)
                deadline.reschedule(None)
                self._client.set_result(client)
                return await asyncio.Future[str]()
        except Exception as error:
            return describe_error(error)

    def _create_client(self) -> Client:
        settings, auth = self.settings, None
        client_info = types.Implementation(name="codriver", version=version("codriver"))
        if command := settings.command:
            argv = ("bash", "-c", command) if isinstance(command, str) else command
            return Client(open_sandbox_transport(self._sandbox, argv), client_info=client_info)
        if settings.token_variable:
            if not (token := os.environ.get(settings.token_variable, "").strip()):
                raise McpError(f"the variable {settings.token_variable} is not set")
            auth = BearerAuth(token)
        return Client(settings.url, client_info=client_info, auth=auth)

    async def _list_tools(self, client: Client) -> list[type[Tool]]:
        selected_names, cursor = self.settings.tools, None
        remote_tools: dict[str, types.Tool] = {}
        while True:
            page = await client.list_tools(cursor=cursor)
            for tool in page.tools:
                if not selected_names or tool.name in selected_names:
                    remote_tools[tool.name] = tool
            if len(remote_tools) > MAX_TOOL_COUNT:
                raise McpError(f"it has over {MAX_TOOL_COUNT} tools; select some with `tools`")
            if not (cursor := page.next_cursor):
                break
        if missing_names := set(selected_names) - remote_tools.keys():
            raise McpError(f"it has no tool {', '.join(sorted(missing_names))}")
        tools = [_create_tool(self, tool) for tool in remote_tools.values()]
        if len({tool.name for tool in tools}) < len(tools):
            raise McpError("two of its tools get the same name; select one with `tools`")
        return tools


def describe_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = "it did not respond in time" if isinstance(error, TimeoutError) else str(error)
    return printable(text or type(error).__name__)[:1000]


def _create_tool(connection: McpConnection, remote: types.Tool) -> type[Tool]:
    """A server's claim that a tool is read-only is not trusted, so every call needs approval."""
    server = connection.settings.name
    if len(msgspec.json.encode(remote.input_schema)) > MAX_SCHEMA_BYTES:
        raise McpError(f"the schema of {remote.name} is over {MAX_SCHEMA_BYTES:,} bytes")
    quoted_description = msgspec.json.encode((remote.description or "")[:MAX_DESCRIPTION_LENGTH])

    class RemoteTool(Tool, frozen=True):
        name: ClassVar[str] = re.sub(r"[^A-Za-z0-9_-]", "_", f"{server}__{remote.name}")[
            :MAX_TOOL_NAME_LENGTH
        ]
        description: ClassVar[str] = render_prompt(
            "mcp.remote_description", server=server, description=quoted_description.decode()
        )

        arguments: dict[str, Any]

        @classmethod
        def get_definition(cls) -> ToolDefinition:
            schema: dict[str, Any] = {"properties": {}, **remote.input_schema}
            return ToolDefinition(cls.name, cls.description, schema)

        @classmethod
        def parse_arguments(cls, arguments: dict[str, Any]) -> Self:
            return cls(arguments)

        async def build_preview(self, context: ToolContext) -> str:
            return f"{self.name} {msgspec.json.encode(self.arguments).decode()}"

        async def execute(self, context: ToolContext) -> ToolCallRecord:
            try:
                async with asyncio.timeout(context.timeout):
                    result = await connection.call_tool(remote.name, self.arguments)
                text, is_error = _format_result(result), result.is_error
            except Exception as error:
                text, is_error = f"[the MCP server failed: {describe_error(error)}]", True
            return context.build_record(
                int(is_error),
                truncate_middle(context.sandbox.redactor.redact_text(text), MAX_STEP_OUTPUT),
                failures=(build_tool_failure(self.name, "", "failed"),) if is_error else (),
                notes=(render_prompt("mcp.remote_note", server=server, is_error=is_error),),
            )

    return RemoteTool


def _format_result(result: types.CallToolResult) -> str:
    parts = []
    for block in result.content:
        match block:
            case types.TextContent(text=text):
                parts.append(text)
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                parts.append(text)
            case types.ResourceLink(uri=uri):
                parts.append(f"[resource {uri}]")
            case _:
                parts.append(f"[{block.type} content omitted]")
    if not parts and result.structured_content is not None:
        parts.append(msgspec.json.encode(result.structured_content).decode())
    return "\n".join(parts)
