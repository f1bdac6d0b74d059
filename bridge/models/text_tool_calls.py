"""Parses the tool calls that a model wrote as text.

A response runs only if it consists of calls and nothing else. Prose in any language can turn a
code block into an offer, an example or a report, so prose is never interpreted.
"""

import re
from collections.abc import Sequence
from typing import Any

from codriver.bridge.models.protocol import ToolCall, ToolDefinition
from codriver.bridge.models.tool_arguments import (
    parse_arguments,
    parse_literal,
    parse_python_arguments,
    repair_tool_call,
    unwrap_arguments,
)

SHELL_LANGUAGES = ("bash", "sh", "shell", "zsh")
CALL_LANGUAGES = ("", "json", "xml", "tool_code", *SHELL_LANGUAGES)
# A shell fence calls the first tool that requires exactly these parameters.
SHELL_PARAMETERS = ("command",)
# Each candidate may cost a pass over the text, so this limit keeps the time linear.
MAX_CANDIDATES = 64

TAGS = r"(?:tool_calls?|tools|function_calls?)"
STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
CANDIDATE = re.compile(
    rf"""(?P<fence>(?:^(?P<indent>[ ]{{0,8}})|(?<=:)[ ]?)
                   (?P<ticks>```++)[ ]*+(?P<language>[^`\n]*+)\n)
       | (?P<quoted>^[ ]{{0,3}}>.*|`++[^`\n]*+`*+|<tool_response>(?s:.*?)(?:</tool_response>|\Z))
       | (?P<tag><\|?{TAGS}\|?>|\[TOOL_CALLS\]|<\|python_tag\|>|(?=<function=))
       | (?P<json>(?:^|(?<=:))[ ]{{0,8}}(?=\[?\s{{0,16}}\{{\s{{0,32}}["']))
       | (?P<bare>^[ ]{{0,8}}(?=(?P<name>\w[\w.-]*+)[ :({{]))""",
    re.M | re.X,
)
LINE = re.compile(r".*\n|.+")
CLOSING_TAG = re.compile(rf"\s*+<\|?/{TAGS}\|?>")
NAME_FIRST = re.compile(rf"\s*+([\w.-]++)\s*+(?:</{TAGS}>|\[ARGS\]|:)?\s*+(?=\{{\s*+[\"'}}])")
FUNCTION = re.compile(r"\s*+<function=([\w.-]++)>(.*?)(?:</function>|\Z)", re.S)
PARAMETER = re.compile(r"<parameter=([^<>\n]++)>(?:\r?\n)?(.*?)(?:(?:\r?\n)?</parameter>|\Z)", re.S)
MALFORMED_CALL = re.compile(r'[\s[]*+\{\s*+"name":\s*+"(\w++)".*?(?=</tool_call>|\Z)', re.S)
OBJECT_START = re.compile(r"[\s,[]*+(?=\{)")
LIST_END = re.compile(r"\s*+\]")
TOKEN = re.compile(rf"""{STRING}|[][{{}}()"'<`]""", re.S)
HEREDOC = re.compile(r"""(?<![<\d])<<-?[ ]?["'\\]?([A-Za-z_]\w*+)(?!\))""")
BARE_NAME = re.compile(r"([\w.-]++):?[ ]*+")
WORD = re.compile(rf"({STRING}|[^\s'\"]\S*+)[ ]*+", re.S)
REST_OF_LINE = re.compile(rf"({STRING}|`[^`\n]*+`)[ \r]*+$|.*", re.M)
KEYWORD = re.compile(rf"(?:([\w-]++)=)?({STRING}|[^\s'\"]\S*+)[ ]*+", re.S)
# An unquoted argument with this ending may be a sentence about the tool.
SENTENCE_END = re.compile(r"(?:[^\s./*][.:]|[!?\u2026\u3002\u061f\uff01\uff1f])\s*+\Z")

# The calls at a position, and the index at which they end.
ParseResult = tuple[list[ToolCall], int]
ToolsByName = dict[str, ToolDefinition]


def parse_tool_calls(
    text: str, tools: Sequence[ToolDefinition], native: bool = False
) -> tuple[str, list[ToolCall]]:
    """Return ("", calls) if `text` consists of calls only, and otherwise (text, []).

    With `native`, the model has a tool interface, so a shell fence is never a call.
    """
    prose, calls = _split_calls(text, {tool.name: tool for tool in tools}, native)
    return (text.strip(), []) if prose else ("", [repair_tool_call(call, tools) for call in calls])


def contains_tool_call(text: str, tools: Sequence[ToolDefinition], native: bool) -> bool:
    """Return whether a response that ran nothing may have been intended as a call."""
    _, calls = _split_calls(text, {tool.name: tool for tool in tools}, native)
    return bool(calls or parse_tool_calls(text, tools)[1])


def _split_calls(text: str, tools: ToolsByName, native: bool) -> tuple[str, list[ToolCall]]:
    prose: list[str] = []
    all_calls: list[ToolCall] = []
    prose_start = position = candidate_count = 0
    while candidate_count < MAX_CANDIDATES and (match := CANDIDATE.search(text, position)):
        calls: list[ToolCall] = []
        end = match.end()
        if not match["quoted"] and match["name"] in (None, *tools):
            candidate_count += 1
            calls, end = _parse_candidate(text, match, tools)
        if calls and not (native and (match["language"] or "").strip().lower() in SHELL_LANGUAGES):
            prose.append(text[prose_start : match.start()])
            all_calls += calls
            prose_start = end
        position = max(end, match.start() + 1)
    return "".join([*prose, text[prose_start:]]).strip(), all_calls


def _parse_candidate(text: str, match: re.Match[str], tools: ToolsByName) -> ParseResult:
    if match["fence"]:
        body, end = _read_fence_body(text, match)
        return _parse_fence_body(body.strip(), match["language"].strip().lower(), tools), end
    if match["json"] is not None:
        return _parse_json_calls(text, match.end(), tools)
    if match["name"]:
        tool = tools.get(match["name"])
        return _parse_bare_call(text, match.end(), tool) if tool else ([], match.end())
    calls, end = _parse_tagged_call(text, match.end())
    closing_tag = CLOSING_TAG.match(text, end)
    return calls, closing_tag.end() if closing_tag else end


def _read_fence_body(text: str, opening: re.Match[str]) -> tuple[str, int]:
    """A fence inside a here-document is content, and does not close the outer fence."""
    body: list[str] = []
    delimiter = first_closing = None
    for line in LINE.finditer(text, opening.end()):
        stripped = line[0].strip()
        if stripped.startswith(opening["ticks"]) and not stripped.strip("`"):
            if delimiter is None:
                return "".join(body), line.end()
            first_closing = first_closing or (len(body), line.end())
        body.append(line[0].removeprefix(opening["indent"] or "").replace("\r\n", "\n"))
        if stripped == delimiter:
            delimiter = None
        elif delimiter is None and (heredoc := HEREDOC.search(stripped)):
            delimiter = heredoc[1]
    if delimiter and first_closing:  # An unterminated here-document must not absorb the prose.
        return "".join(body[: first_closing[0]]), first_closing[1]
    # The fence is unterminated, or closed at the end of its last line.
    content, _, prose = "".join(body).rstrip().rpartition(opening["ticks"])
    return (content, len(text) - len(prose)) if content else (prose, len(text))


def _parse_fence_body(body: str, language: str, tools: ToolsByName) -> list[ToolCall]:
    all_calls: list[ToolCall] = []
    while language in CALL_LANGUAGES and len(all_calls) < MAX_CANDIDATES:
        match = CANDIDATE.match(body)
        if not match or match["fence"] or match["quoted"]:
            break
        calls, end = _parse_candidate(body, match, tools)
        if not calls:
            break
        all_calls += calls
        body = body[end:].strip()
    shell_tool = next((t for t in tools.values() if t.required_names == SHELL_PARAMETERS), None)
    if body and shell_tool and language in SHELL_LANGUAGES:
        return [*all_calls, ToolCall(shell_tool.name, {"command": body.removeprefix("$ ")})]
    return [] if body else all_calls


def _parse_tagged_call(text: str, position: int) -> ParseResult:
    if match := FUNCTION.match(text, position):
        arguments = dict(PARAMETER.findall(match[2])) or parse_arguments(match[2])
        return [ToolCall(match[1], arguments)], match.end()
    if match := NAME_FIRST.match(text, position):
        source, end = _read_brackets(text, match.end())
        return [ToolCall(match[1], parse_arguments(source))], end
    calls, end = _parse_json_calls(text, position, tools=None)
    # A malformed call is returned without arguments, so that the model gets an error for it.
    if not calls and (match := MALFORMED_CALL.match(text, position)):
        return [ToolCall(match[1], {})], match.end()
    return calls, end


def _parse_json_calls(text: str, position: int, tools: ToolsByName | None) -> ParseResult:
    """Parse consecutive objects, in a list or not. With `tools` None, any name is a call."""
    all_calls: list[ToolCall] = []
    while opening := OBJECT_START.match(text, position):
        source, end = _read_brackets(text, opening.end())
        value = parse_literal(source)
        nested_calls = value.get("tool_calls") if isinstance(value, dict) else None
        items = nested_calls if isinstance(nested_calls, list) else [value]
        if not (calls := [call for item in items if (call := _convert_to_call(item, tools))]):
            return all_calls, position if all_calls else end
        all_calls, position = all_calls + calls, end
    closing = LIST_END.match(text, position)
    return all_calls, closing.end() if closing else position


def _convert_to_call(item: Any, tools: ToolsByName | None) -> ToolCall | None:
    if isinstance(item, dict) and isinstance(item.get("function"), dict):
        item = item["function"]
    if not isinstance(item, dict) or {"description", "parameters"} <= item.keys():
        return None  # The latter is a tool definition.
    name = item.pop("name", None) or item.pop("tool", None) or item.pop("function", None)
    key = next((key for key in ("arguments", "parameters", "args") if key in item), None)
    # Outside a tag, an object with a name may be only data.
    if isinstance(name, str) and (tools is None or name in tools or key == "arguments"):
        return ToolCall(name, unwrap_arguments(item, key) if key else item)
    return None


def _read_brackets(text: str, position: int) -> tuple[str, int]:
    """Read the bracketed text at `position`, and append any missing closing brackets."""
    closers: list[str] = []
    end = len(text)
    for token in TOKEN.finditer(text, position):
        if token[0] in ("<", "`", '"', "'"):  # A truncated string is never completed.
            end = token.start() if token[0] in "<`" else token.end()
            break
        if token[0] in ("{", "[", "("):
            closers.append({"{": "}", "[": "]", "(": ")"}[token[0]])
        elif token[0] in ("}", "]", ")"):
            closers.pop()
            if not closers:
                end = token.end()
                break
    return text[position:end] + "".join(reversed(closers)), end


def _parse_bare_call(text: str, position: int, tool: ToolDefinition) -> ParseResult:
    """Parse a line that starts with the tool's name: `NAME VALUE`, `NAME(key="value")`."""
    if NAME_FIRST.match(text, position):
        return _parse_tagged_call(text, position)
    match = BARE_NAME.match(text, position)
    assert match
    if text[match.end(1)] == "(":
        source, end = _read_brackets(text, match.end())
        arguments = parse_python_arguments(source, tool.required_names)
        return [ToolCall(tool.name, arguments)] if arguments else [], end
    arguments, end = _parse_keyword_arguments(text, match.end(), tool.required_names)
    if not arguments and len(tool.required_names) == 1:
        arguments, end = _parse_single_argument(text, match.end(), *tool.required_names)
    elif not arguments and tool.required_names == ("path", "content"):
        arguments, end = _parse_path_and_content(text, match.end())
    return ([ToolCall(tool.name, arguments)], end) if arguments else ([], match.end())


def _parse_keyword_arguments(
    text: str, position: int, required_names: Sequence[str]
) -> tuple[dict[str, str], int]:
    """Parse `a "x" append=true`: a keyword after a delimited value is an argument."""
    arguments: dict[str, str] = {}
    positional_names = iter(required_names)
    has_keyword = False
    while word := KEYWORD.match(text, position):
        key = word[1] or next(positional_names, None)
        is_delimited = key == "path" or word[2].startswith(("'", '"'))
        is_option = word[1] and arguments and key not in required_names
        if key is None or key in arguments or not (is_delimited or is_option):
            return {}, position
        arguments[key], position = _unquote_word(word[2].rstrip(",")), word.end()
        has_keyword = has_keyword or bool(word[1])
    return arguments if has_keyword and set(required_names) <= arguments.keys() else {}, position


def _parse_single_argument(text: str, position: int, name: str) -> tuple[dict[str, str], int]:
    start = _skip_parameter_name(text, position, name)
    value, end = _read_rest_of_line(text, start)
    is_one_value = name in SHELL_PARAMETERS or WORD.fullmatch(text[start:end].strip())
    is_call = value and is_one_value and not SENTENCE_END.search(text[start:end][-80:])
    return {name: value} if is_call else {}, end


def _parse_path_and_content(text: str, position: int) -> tuple[dict[str, str], int]:
    if not (path := WORD.match(text, _skip_parameter_name(text, position, "path"))):
        return {}, position
    content_start = _skip_parameter_name(text, path.end(), "content")
    content, end = _read_file_content(text, content_start)
    # With unquoted content on the same line, only a file name distinguishes a call from prose.
    if content and text[content_start:end].strip() == content:
        is_file_name = re.search(r"""[./'"]\w""", path[0])
        if not is_file_name or SENTENCE_END.search(content[-80:]):
            return {}, position
    arguments = {"path": _unquote_word(path[1].rstrip(":,"))}
    return arguments if content is None else arguments | {"content": content}, end


def _skip_parameter_name(text: str, position: int, name: str) -> int:
    return position + len(name) + 1 if text.startswith(f"{name}=", position) else position


def _read_file_content(text: str, position: int) -> tuple[str | None, int]:
    """Read the rest of the line, or else the here-document or fence that follows it."""
    rest, end = _read_rest_of_line(text, position)
    start = end + 1
    if heredoc := HEREDOC.match(text, position):
        closing = re.compile(rf"^{heredoc[1]}\r?$", re.M).search(text, start)
        return (text[start : closing.start()], closing.end()) if closing else (None, len(text))
    if text[position:end].strip():
        return rest, end
    match = CANDIDATE.match(text, start + text.startswith("\n", start))
    return _read_fence_body(text, match) if match and match["fence"] else (None, end)


def _read_rest_of_line(text: str, position: int) -> tuple[str, int]:
    line = REST_OF_LINE.match(text, position)
    assert line
    return _unquote_word(line[1]) if line[1] else line[0].strip(), line.end()


def _unquote_word(word: str) -> str:
    if not word.startswith(("'", '"', "`")):
        return word
    value = parse_literal(word)
    return value if isinstance(value, str) else word[1:-1]
