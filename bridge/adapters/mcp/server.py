"""The MCP tools and resources of a room. The transports authenticate the caller."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from importlib.metadata import version
from typing import Annotated, Any, NamedTuple

import msgspec
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from msgspec import Meta

from codriver.bridge.harness.tools import registry
from codriver.bridge.harness.tools.base import Tool
from codriver.bridge.room.events import Member
from codriver.bridge.room.room import AgentSession, Room
from codriver.errors import CodriverError
from codriver.prompts import load_table, render_prompt

TEXTS = load_table("mcp")
SANDBOX_TOOL_NAMES = (
    "run_shell",
    "send_input",
    "read_file",
    "write_file",
    "edit_file",
    "report_finding",
)
REPORT_PAGE_CHARACTERS = 40_000
# A client may reset its request timeout on each progress notification.
PROGRESS_INTERVAL_SECONDS = 10

Context = ServerRequestContext[Any, Any]


class Caller(NamedTuple):
    room: Room
    member: Member
    session: AgentSession


class RoomTool(Tool, frozen=True):
    """A tool that calls a room operation, and is not a step of the agent's task."""

    async def call_room(self, caller: Caller) -> str:
        raise NotImplementedError


class RunTask(RoomTool, frozen=True, forbid_unknown_fields=True):
    name = "run_task"
    description = TEXTS[name]

    task: Annotated[str, Meta(description=TEXTS["run_task_text"])]
    checks: Annotated[list[str], Meta(description=TEXTS["run_task_checks"])] = []

    async def call_room(self, caller: Caller) -> str:
        result = await caller.room.run_task(caller.member, self.task, self.checks)
        return msgspec.json.encode(result).decode()


class GetScope(RoomTool, frozen=True, forbid_unknown_fields=True):
    name = "get_scope"
    description = TEXTS[name]
    is_read_only = True

    async def call_room(self, caller: Caller) -> str:
        status = caller.room.get_status()
        return msgspec.json.encode({"scope": status.scope, "notes": status.notes}).decode()


class GetReport(RoomTool, frozen=True, forbid_unknown_fields=True):
    name = "get_report"
    description = TEXTS[name]
    is_read_only = True

    offset: Annotated[int, Meta(ge=0, description=TEXTS["get_report_offset"])] = 0

    async def call_room(self, caller: Caller) -> str:
        report = await caller.room.build_report(caller.member, "md")
        end = self.offset + REPORT_PAGE_CHARACTERS
        if end >= len(report):
            return report[self.offset :]
        footer = render_prompt("room.more", count=len(report) - end, offset=end)
        return f"{report[self.offset : end]}\n{footer}"


ROOM_TOOLS: dict[str, type[RoomTool]] = {it.name: it for it in (RunTask, GetScope, GetReport)}
TOOLS = [*(it for it in registry.TOOLS if it.name in SANDBOX_TOOL_NAMES), *ROOM_TOOLS.values()]
SCOPE_RESOURCE = types.Resource(
    uri="codriver://scope", name="scope", description=TEXTS["get_scope"], mime_type="text/plain"
)
REPORT_RESOURCE = types.Resource(
    uri="codriver://report",
    name="report",
    description=TEXTS["get_report"],
    mime_type="text/markdown",
)


def create_server(identify_caller: Callable[[Context], Awaitable[Caller]]) -> Server[Any]:
    definitions = {tool.name: _build_definition(tool) for tool in TOOLS}

    async def list_tools(context: Context, _: object) -> types.ListToolsResult:
        await identify_caller(context)
        return types.ListToolsResult(tools=list(definitions.values()))

    async def call_tool(
        context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in definitions:
            message = render_prompt("tools.unknown", name=params.name, names=definitions)
            raise MCPError(types.INVALID_PARAMS, message)
        call = _call_tool(await identify_caller(context), params.name, params.arguments or {})
        text, is_error = await _await_with_progress(context, call)
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)

    async def list_resources(context: Context, _: object) -> types.ListResourcesResult:
        return types.ListResourcesResult(resources=[SCOPE_RESOURCE, REPORT_RESOURCE])

    async def list_templates(context: Context, _: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=[])

    async def read_resource(
        context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        caller = await identify_caller(context)
        try:
            if params.uri == SCOPE_RESOURCE.uri:
                resource, text = SCOPE_RESOURCE, await GetScope().call_room(caller)
            elif params.uri == REPORT_RESOURCE.uri:
                resource, text = (
                    REPORT_RESOURCE,
                    await caller.room.build_report(caller.member, "md"),
                )
            else:
                message = f"unknown resource {params.uri}"
                raise MCPError(types.INVALID_PARAMS, message, {"uri": params.uri})
        except CodriverError as error:
            raise MCPError(types.INVALID_REQUEST, str(error)) from None
        contents = types.TextResourceContents(
            uri=resource.uri, mime_type=resource.mime_type, text=text
        )
        return types.ReadResourceResult(contents=[contents])

    return Server(
        "codriver",
        version=version("codriver"),
        instructions=TEXTS["instructions"],
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read_resource,
    )


def get_client_name(context: Context) -> str:
    """The name is the client's own claim, so it carries no permissions."""
    params = context.session.client_params
    name = params.client_info.name if params else ""
    return "-".join("".join(filter(str.isprintable, name)).split())[:40] or "agent"


def _build_definition(tool: type[Tool]) -> types.Tool:
    definition = tool.get_definition()
    # A finding needs no approval, but it changes the room.
    is_read_only = tool.is_read_only and tool.name != "report_finding"
    return types.Tool(
        name=definition.name,
        description=definition.description,
        input_schema=definition.parameters,
        annotations=types.ToolAnnotations(read_only_hint=is_read_only),
    )


async def _call_tool(caller: Caller, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
    """Returns the result's text, and whether it is an error. A command's exit code is not one."""
    try:
        if tool := ROOM_TOOLS.get(name):
            return await tool.parse_arguments(arguments).call_room(caller), False
        result = await caller.room.call_tool(caller.member, caller.session, name, arguments)
    except msgspec.ValidationError as error:
        return render_prompt("tools.bad_arguments", name=name, problem=error), True
    except CodriverError as error:
        return str(error), True
    if not result.step or result.step.not_run:
        return result.text, True
    return result.text, not registry.is_shell_tool(name) and result.step.exit_code != 0


async def _await_with_progress(
    context: Context, call: Coroutine[Any, Any, tuple[str, bool]]
) -> tuple[str, bool]:
    if "progress_token" not in (context.meta or {}):
        return await call
    task, elapsed_seconds = asyncio.create_task(call), 0
    try:
        while not (await asyncio.wait([task], timeout=PROGRESS_INTERVAL_SECONDS))[0]:
            elapsed_seconds += PROGRESS_INTERVAL_SECONDS
            await context.session.report_progress(elapsed_seconds)
        return task.result()
    finally:
        task.cancel()
