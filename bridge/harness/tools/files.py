"""The tools that read and write a text file."""

import difflib
import re
from typing import Annotated, Self

from msgspec import Meta
from msgspec.structs import replace

from codriver.bridge.harness.shell_syntax import SimpleCommand
from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools import overwrite_guard
from codriver.bridge.harness.tools.base import (
    CallDescription,
    CallRefused,
    NonBlankText,
    Tool,
    ToolContext,
)
from codriver.bridge.harness.tools.failures import build_tool_failure
from codriver.bridge.harness.tools.paging import PAGE_LOOKAHEAD_BYTES, build_page, read_lines
from codriver.bridge.harness.tools.path_policy import resolve_allowed_path
from codriver.prompts import load_table, render_prompt
from codriver.sandbox.protocol import FileError

MAX_DIFF_BYTES = 200_000
CONTEXT_LINE_COUNT = 3
DESCRIPTIONS = load_table("tools")


class FileTool(Tool, frozen=True):
    path: NonBlankText

    @property
    def target(self) -> str:
        return self.path

    def get_commands(self) -> tuple[SimpleCommand, ...]:
        writes = () if self.is_read_only else (self.path,)
        return (SimpleCommand(f"{self.name} {self.path}", self.name, (self.path,), None, writes),)

    async def prepare(self, context: ToolContext) -> Self:
        path = await resolve_allowed_path(context, self.path, is_write=not self.is_read_only)
        return replace(self, path=path)

    def _build_error_record(self, context: ToolContext, error: Exception) -> ToolCallRecord:
        failure = build_tool_failure(self.name, self.path, "failed", 1)
        return context.build_record(1, str(error), failures=(failure,))


class ReadFile(FileTool, frozen=True):
    name = "read_file"
    description = DESCRIPTIONS[name]
    is_read_only = True

    offset: Annotated[int, Meta(ge=0, description=DESCRIPTIONS["read_file_offset"])] | None = None
    start_line: Annotated[int, Meta(ge=0, description=DESCRIPTIONS["start_line"])] | None = None
    line_count: Annotated[int, Meta(ge=1, description=DESCRIPTIONS["line_count"])] | None = None

    @property
    def is_numbered(self) -> bool:
        return self.start_line is not None or self.line_count is not None

    def describe_call(self) -> CallDescription:
        return CallDescription(self.path)

    def format_as_text(self) -> str | None:
        return f"{self.name} {self.path}" if self.offset is None and not self.is_numbered else None

    async def prepare(self, context: ToolContext) -> Self:
        if self.offset and self.is_numbered:
            raise CallRefused(render_prompt("tools.offset_and_lines"))
        return await super().prepare(context)

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        offset, limit = self.offset or 0, context.page_size + PAGE_LOOKAHEAD_BYTES
        try:
            if self.is_numbered:
                return await read_lines(context, self.path, self.start_line or 1, self.line_count)
            data = await context.sandbox.read_bytes(self.path, offset, limit)
        except FileError as error:
            return self._build_error_record(context, error)
        page, notes = build_page(context, self.path, offset, data)
        return context.build_record(0, page.text, notes=notes, page=page)


class WriteFile(FileTool, frozen=True):
    name = "write_file"
    description = DESCRIPTIONS[name]

    content: str

    def describe_call(self) -> CallDescription:
        return CallDescription(self.path, self.content)

    def format_as_text(self) -> str:
        return f"{self.name} {self.path}\n```\n{self.content.rstrip()}\n```"

    async def prepare(self, context: ToolContext) -> Self:
        call = await super().prepare(context)
        content = await overwrite_guard.guard_write(context, call.path, call.content)
        return replace(call, content=content)

    async def build_preview(self, context: ToolContext) -> str:
        try:
            old_data = await context.sandbox.read_bytes(self.path, limit=MAX_DIFF_BYTES + 1)
            old_path = self.path
        except FileError:
            old_data, old_path = b"", "/dev/null"
        if max(len(old_data), len(self.content)) > MAX_DIFF_BYTES:
            return f"{self.path} is replaced whole by:\n{self.content}"
        old_text = old_data.decode(errors="replace")
        diff = build_diff(context, old_text, self.content, old_path, self.path)
        return diff or f"{self.path} is written again, unchanged"

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        try:
            await context.sandbox.write_file(self.path, self.content)
        except FileError as error:
            return self._build_error_record(context, error)
        output = render_prompt("tools.wrote", size=len(self.content.encode()), path=self.path)
        is_reformatted = self.content != context.call.arguments["content"]
        notes = (render_prompt("tools.kept_format"),) if is_reformatted else ()
        return context.build_record(0, output, notes=notes, written_path=self.path)


def build_diff(
    context: ToolContext, old_text: str, new_text: str, old_path: str, new_path: str
) -> str:
    """Returns a redacted unified diff. Only the region that differs goes through difflib."""
    redact_text = context.sandbox.redactor.redact_text
    # Redacted first, because a diff's line prefixes would split a secret of several lines.
    old_lines, new_lines = (_split_lines(redact_text(text)) for text in (old_text, new_text))
    start = _count_skippable_lines(old_lines, new_lines)
    end = _count_skippable_lines(old_lines[start:][::-1], new_lines[start:][::-1])
    sides = old_lines[start : len(old_lines) - end], new_lines[start : len(new_lines) - end]
    return "\n".join(
        re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + start), line)
        if line.startswith("@@")
        else line
        for line in difflib.unified_diff(*sides, old_path, new_path, lineterm="")
    )


def _count_skippable_lines(old_lines: list[str], new_lines: list[str]) -> int:
    pairs = enumerate(zip(old_lines, new_lines, strict=False))
    shorter_count = min(len(old_lines), len(new_lines))
    equal_count = next((index for index, (old, new) in pairs if old != new), shorter_count)
    return max(0, equal_count - CONTEXT_LINE_COUNT)


def _split_lines(text: str) -> list[str]:
    *lines, remainder = text.split("\n")
    return [*lines, f"{remainder}\n\\ No newline at end of file"] if remainder else lines
