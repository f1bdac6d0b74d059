"""Prevents a whole-file write from destroying content that the model has not seen."""

import difflib
import errno
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress

from codriver.bridge.harness.shell_syntax import parse_commands
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.tools.base import CallRefused, ToolContext
from codriver.bridge.harness.tools.paging import build_page
from codriver.bridge.harness.tools.shell import get_shell_command
from codriver.prompts import render_prompt
from codriver.sandbox.protocol import FileError
from codriver.sandbox.redaction import Redactor

# No model can see all of a larger file, so it is never replaced.
MAX_REPLACED_BYTES = 1 << 20
BOM = "\ufeff"
LINE = re.compile(r"(?=.)([^\r\n]*)(\r\n|\r|\n|)", re.DOTALL)
# As `cat -n`, `nl` and `grep -n` print it.
LINE_NUMBER = re.compile(r"^ *\d+[\t:]", re.MULTILINE)
SECRET_PLACEHOLDER = re.compile(r"\[(?:secret \w+|redacted)\]")


async def guard_write(context: ToolContext, path: str, content: str) -> str:
    """Returns `content` in the format of the file at `path`. Raises CallRefused on data loss."""
    if _was_approved_unguarded(context):
        return content
    try:
        data = await context.sandbox.read_bytes(path, limit=MAX_REPLACED_BYTES + 1)
    except FileError as error:
        if error.errno != errno.ENOENT:
            raise CallRefused(render_prompt("tools.unreadable", problem=error)) from None
        data = b""
    if len(data) > MAX_REPLACED_BYTES:
        raise CallRefused(render_prompt("tools.too_large", path=path, limit=MAX_REPLACED_BYTES))
    old_text = decode_file(path, data)
    check_placeholders(context.state, old_text, content)
    content = preserve_format(old_text, content)
    if content != old_text:
        _require_seen(context, path, old_text)
    return content


async def guard_redirections(context: ToolContext, command: str) -> None:
    """Raises CallRefused if `command` would replace unseen content with literal text."""
    if _was_approved_unguarded(context):
        return
    for name in find_literal_overwrites(command):
        with suppress(FileError):
            path = await context.sandbox.resolve_path(name)
            data = await context.sandbox.read_bytes(path, limit=MAX_REPLACED_BYTES)
            _require_seen(context, path, decode_file(path, data))


def decode_file(path: str, data: bytes) -> str:
    """Raises CallRefused if the model cannot reproduce `data`, because it is not UTF-8 text."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise CallRefused(render_prompt("tools.not_utf8", path=path, offset=error.start)) from None
    if "\0" in text:
        raise CallRefused(render_prompt("tools.not_utf8", path=path, offset=data.index(0)))
    return text


def check_placeholders(state: TaskState, old_text: str, new_text: str) -> None:
    """Raises CallRefused if `new_text` contains a substitute that was shown for other bytes."""
    placeholders = SECRET_PLACEHOLDER.findall(new_text)
    if "\ufffd" in new_text and any("\ufffd" in record.step.output for record in state.records):
        placeholders.append("\ufffd")
    for placeholder in placeholders:
        if placeholder not in old_text and (old_text or placeholder == "\ufffd"):
            raise CallRefused(render_prompt("tools.placeholder", placeholder=placeholder))


def preserve_format(old_text: str, new_text: str) -> str:
    """Returns `new_text` with the BOM and line endings of `old_text`, which models do not copy.

    An unchanged line keeps its own ending. A changed line takes that of the line it replaces.
    """
    if not (old_text and new_text):
        return new_text
    bom = BOM if old_text.startswith(BOM) or new_text.startswith(BOM) else ""
    old_lines, new_lines = (LINE.findall(text.removeprefix(BOM)) for text in (old_text, new_text))
    old_endings = [ending for _, ending in old_lines if ending] or ["\n"]
    matcher = difflib.SequenceMatcher(
        None, [body for body, _ in old_lines], [body for body, _ in new_lines]
    )
    result = [bom]
    for operation, old_start, _, new_start, new_end in matcher.get_opcodes():
        for index in range(new_start, new_end):
            body, ending = new_lines[index]
            old_index = old_start + index - new_start
            is_last = index == len(new_lines) - 1
            if "\r" not in ending:
                if operation == "equal" and is_last:
                    ending = old_lines[old_index][1]
                elif ending:
                    ending = old_endings[min(old_index, len(old_endings) - 1)]
            result += body, ending
    return "".join(result)


def find_unseen_offset(state: TaskState, path: str, text: str, redactor: Redactor) -> int | None:
    """Returns the first byte offset of `text` that the model has not seen, or None.

    The comparison is by content, so a file that has changed since it was shown is unseen. Output
    counts only if the request for the current response contained all of it.
    """
    response_index = max(
        i for i, message in enumerate(state.messages) if message.role == "assistant"
    )
    prompt = "\n".join(message.content for message in state.messages[:response_index])
    lines = _normalize_lines(redactor.redact_text(text))
    # The task message can quote all of a short file.
    if not text.strip() or _is_quoted(state, path, lines):
        return None
    data, offset, pages = text.encode(), 0, []
    for record in reversed(state.records):
        if _was_written_or_printed(record, path, lines, prompt):
            return None
        if (page := record.page) and page.path == path and record.step.output.strip() in prompt:
            pages.append(page)
    for page in sorted(pages, key=lambda page: page.offset):
        is_current = redactor.redact_bytes(data[page.offset : page.end]) == page.text.encode()
        if is_current and page.offset <= offset:
            offset = max(offset, page.end)
    return offset if offset < len(data) else None


def find_literal_overwrites(command: str) -> Iterator[str]:
    """Yields the paths that `command` truncates and fills with literal text."""
    for part in parse_commands(command):
        if part.prints_literal:
            for path in part.writes:
                if not re.search(rf""">>\s*["']?{re.escape(path)}""", command):
                    yield path


def _was_approved_unguarded(context: ToolContext) -> bool:
    """A task that release 0.1.0 paused has no record of which pages the model has seen."""
    return context.approved_target is not None and not context.state.awaiting_checked


def _require_seen(context: ToolContext, path: str, text: str) -> None:
    offset = find_unseen_offset(context.state, path, text, context.sandbox.redactor)
    if offset is not None:
        page, notes = build_page(context, path, offset, text.encode()[offset:])
        raise CallRefused(f"{render_prompt('tools.unseen', path=path)}\n{page.text}", page, notes)


def _is_quoted(state: TaskState, path: str, lines: str) -> bool:
    is_named = any(file.path == path for file in state.initial_files.values())
    return is_named and lines in _normalize_lines(state.messages[0].content)


def _was_written_or_printed(record: ToolCallRecord, path: str, lines: str, prompt: str) -> bool:
    step = record.step
    if record.written_path == path:
        return _normalize_lines(str(step.arguments["content"])) == lines
    if not record.ran or not (command := get_shell_command(step)):
        return False
    name = posixpath.basename(path)
    if name in map(posixpath.basename, find_literal_overwrites(command)):
        return all(line in command for line in lines.splitlines())
    if (name not in command and "*" not in command) or step.output.strip() not in prompt:
        return False
    outputs = step.output, LINE_NUMBER.sub("", step.output)
    return any(lines in _normalize_lines(output) for output in outputs)


def _normalize_lines(text: str) -> str:
    """Returns the non-blank lines between newlines, so that a substring is a run of whole lines."""
    lines = (line.rstrip() for line in text.replace(BOM, "").splitlines())
    return "\n" + "".join(f"{line}\n" for line in lines if line)
