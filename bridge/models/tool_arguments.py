"""Parses and repairs the arguments of a tool call. A missing value is never guessed."""

import ast
import json
import re
import shlex
import warnings
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from codriver.bridge.models.protocol import ToolCall, ToolDefinition

# Names that models trained on other harnesses use for a parameter, whatever its tool.
PARAMETER_ALIASES = {
    "command": ("cmd", "script", "commands", "shell_command"),
    "path": ("file", "filename", "file_name", "filepath", "file_path"),
    "content": ("contents", "text", "data"),
}
ENVELOPE_KEYS = ("name", "id", "index", "type", "required")
OBJECT_SEPARATOR = re.compile(r"[\s,]*+(?=\{)")
BACKSLASH = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')


def repair_tool_call(call: ToolCall, tools: Sequence[ToolDefinition]) -> ToolCall:
    """Correct unambiguous errors in a call to one of `tools`. The tool rejects the rest."""
    name = call.name.strip().lower().removeprefix("functions.")
    if not (tool := next((tool for tool in tools if tool.name == name), None)):
        return call
    declared_names = tool.parameters.get("properties", {})
    arguments = call.arguments
    for wrapper in ("arguments", "parameters", "properties"):
        if wrapper not in declared_names and isinstance(arguments.get(wrapper), dict):
            arguments = unwrap_arguments(arguments, wrapper)
    if len({key.lower() for key in arguments}) == len(arguments):
        arguments = {k if k in declared_names else k.lower(): v for k, v in arguments.items()}
    arguments = dict(arguments)
    for key in tool.required_names:
        aliases = (alias for alias in PARAMETER_ALIASES.get(key, ()) if alias not in declared_names)
        if used_name := next((alias for alias in (key, *aliases) if alias in arguments), None):
            arguments[key] = _coerce_to_string(key, arguments.pop(used_name))
    return replace(call, name=name, arguments=arguments)


def unwrap_arguments(envelope: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the arguments under `key` plus its siblings, so that none is dropped."""
    siblings = {k: v for k, v in envelope.items() if k != key and k not in ENVELOPE_KEYS}
    return siblings | parse_arguments(envelope[key])


def parse_tool_call(name: str, arguments: object, call_id: str) -> list[ToolCall]:
    """Some servers join the arguments of parallel calls. Each complete object is one call."""
    objects = _split_json_objects(arguments) if isinstance(arguments, str) else []
    first, *others = objects or [parse_arguments(arguments)]
    return [ToolCall(name, first, call_id), *(ToolCall(name, other) for other in others)]


def _split_json_objects(source: str) -> list[dict[str, Any]]:
    """Return the non-empty objects, or none if `source` contains anything else."""
    objects, position, decoder = [], 0, json.JSONDecoder(strict=False)
    while separator := OBJECT_SEPARATOR.match(source, position):
        try:
            value, position = decoder.raw_decode(source, separator.end())
        except (ValueError, RecursionError):
            return []
        objects.append(_to_json_value(value))
    return [] if source[position:].strip() or None in objects else list(filter(None, objects))


def parse_arguments(value: object) -> dict[str, Any]:
    """Accept a dict or its JSON encoding. Any other `value` gives no arguments."""
    for _ in range(2):  # Some servers encode the arguments twice.
        if isinstance(value, str):
            value = parse_literal(value)
    return value if isinstance(value, dict) else {}


def parse_literal(source: str) -> Any:
    """Parse JSON, allowing raw newlines and unescaped backslashes, or else a Python literal."""
    escaped = BACKSLASH.sub(lambda match: match[0] if match[1] else "\\\\", source)
    try:
        return _to_json_value(json.loads(escaped, strict=False))
    except (ValueError, RecursionError):
        return _to_json_value(_parse_expression(source))


def parse_python_arguments(source: str, positional_names: Sequence[str]) -> dict[str, Any] | None:
    """Parse `("a", content="b")`. Return None unless every value is a literal."""
    node = _parse_expression(f"tool{source}")
    if not isinstance(node, ast.Call):
        return None
    names = dict(enumerate(positional_names))
    nodes = {names.get(i, f"argument_{i + 1}"): value for i, value in enumerate(node.args)}
    nodes |= {keyword.arg or "": keyword.value for keyword in node.keywords}
    arguments = {key: _to_json_value(value) for key, value in nodes.items()}
    if None in arguments.values():
        return None
    first_value = next(iter(arguments.values()), None)
    return first_value if isinstance(first_value, dict) and len(arguments) == 1 else arguments


def _coerce_to_string(key: str, value: Any) -> Any:
    if isinstance(value, dict) and value.get("type") == "string":  # A schema fragment.
        names = ("value", "text", key, "content", "default", "description")
        value = next((value[name] for name in names if name in value), value)
    if key == "command" and isinstance(value, list) and all(isinstance(v, str) for v in value):
        is_argv = value and " " not in value[0]
        return shlex.join(value) if is_argv else "\n".join(value)
    if key == "content" and isinstance(value, dict | list | int | float):
        return json.dumps(value, indent=2, ensure_ascii=False)
    return value


def _parse_expression(source: str) -> ast.expr | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _to_json_value(value: Any) -> Any:
    """Return `value` if it can be encoded as UTF-8 JSON, otherwise None."""
    try:
        value = ast.literal_eval(value) if isinstance(value, ast.expr) else value
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, TypeError, RecursionError):
        return None
