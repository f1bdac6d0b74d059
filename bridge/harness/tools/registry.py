"""The registered tools, and the operations on a call that dispatch by its tool's name."""

import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.harness.shell_syntax import SimpleCommand
from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools import editing, files, findings, history, shell, terminals
from codriver.bridge.harness.tools.base import CallDescription, CallRefused, MalformedCall, Tool
from codriver.bridge.models.protocol import ToolCall, ToolDefinition
from codriver.prompts import render_prompt

TOOLS: list[type[Tool]] = [
    shell.RunShell,
    files.WriteFile,
    files.ReadFile,
    editing.EditFile,
    terminals.SendInput,
    history.SearchSteps,
    findings.ReportFinding,
]
# The tools and arguments of a basic profile.
BASIC_ARGUMENTS = {
    "run_shell": ("command", "timeout"),
    "write_file": ("path", "content"),
    "read_file": ("path", "offset"),
}
# Models trained on other harnesses add these. They cannot change what a call does.
COMMENT_ARGUMENTS = ("description", "explanation")


class ToolSet(Struct, frozen=True):
    """The tools that a model is offered."""

    classes: list[type[Tool]]
    definitions: list[ToolDefinition]

    def parse_call(self, call: ToolCall) -> Tool:
        """Raises CallRefused for an unknown tool, an invalid argument or an unknown argument."""
        tool = _convert_arguments(call.name, call.arguments, self.classes)
        schema = next(it.parameters for it in self.definitions if it.name == call.name)
        valid_names = tuple(schema.get("properties", ()))
        unknown_names = [
            name
            for name, value in call.arguments.items()
            if name not in (*valid_names, *COMMENT_ARGUMENTS) and value is not None
        ]
        if unknown_names and not schema.get("additionalProperties"):
            values = {"name": call.name, "unknown": unknown_names, "valid": valid_names}
            raise CallRefused(render_prompt("tools.unknown_arguments", **values))
        return tool


def select_tools(is_basic: bool, host_tools: Sequence[type[Tool]] = ()) -> ToolSet:
    """A host's tool never replaces a registered one of the same name."""
    if is_basic:
        classes = [tool for tool in TOOLS if tool.name in BASIC_ARGUMENTS]
        return ToolSet(classes, [_get_basic_definition(tool) for tool in classes])
    classes = [*TOOLS, *(tool for tool in host_tools if not find_tool(tool.name))]
    return ToolSet(classes, [_get_definition(tool) for tool in classes])


def find_tool(name: str) -> type[Tool] | None:
    return next((tool for tool in TOOLS if tool.name == name), None)


def is_shell_tool(name: str) -> bool:
    return (find_tool(name) or Tool).is_shell


def get_tool_definitions() -> list[ToolDefinition]:
    return select_tools(is_basic=False).definitions


def describe_call(name: str, arguments: dict[str, Any]) -> CallDescription:
    try:
        return _convert_arguments(name, arguments).describe_call()
    except MalformedCall:
        subject = arguments.get("command") or arguments.get("path") or ""
        return CallDescription(str(subject), msgspec.json.encode(arguments).decode())


def format_call(call: ToolCall) -> str:
    """Returns `call` in the text protocol."""
    try:
        text = _convert_arguments(call.name, call.arguments).format_as_text()
    except MalformedCall:
        text = None
    return text or json.dumps({"name": call.name, "arguments": call.arguments})


def get_commands(record: ToolCallRecord) -> tuple[SimpleCommand, ...]:
    """Returns no commands for a host's tool, so that it resolves no failure of a command."""
    step = record.step
    if not (record.ran and find_tool(step.tool)):
        return ()
    return _convert_arguments(step.tool, step.arguments).get_commands()


def get_call_key(name: str, arguments: dict[str, Any]) -> str:
    """Returns a key that is equal for equivalent calls."""
    normalized = (find_tool(name) or Tool).normalize_arguments(arguments)
    return json.dumps([name, normalized], sort_keys=True)


@cache
def _get_basic_definition(tool: type[Tool]) -> ToolDefinition:
    definition = tool.get_definition()
    schemas = definition.parameters["properties"]
    properties = {name: schemas[name] for name in BASIC_ARGUMENTS[tool.name]}
    return replace(definition, parameters=definition.parameters | {"properties": properties})


@lru_cache(maxsize=1024)
def _get_definition(tool: type[Tool]) -> ToolDefinition:
    return tool.get_definition()


def _convert_arguments(
    name: str, arguments: dict[str, Any], tools: Sequence[type[Tool]] = ()
) -> Tool:
    tools = tools or TOOLS
    if not (tool := next((tool for tool in tools if tool.name == name), None)):
        names = [tool.name for tool in tools]
        raise MalformedCall(render_prompt("tools.unknown", name=name, names=names))
    try:
        return tool.parse_arguments(arguments)
    except (msgspec.ValidationError, UnicodeError) as error:
        message = render_prompt("tools.bad_arguments", name=name, problem=error)
        raise MalformedCall(message) from None
