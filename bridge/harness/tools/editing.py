"""The tool that replaces one exact match in a text file."""

import difflib
import re
from collections.abc import Iterable
from typing import Annotated, Self

from msgspec import Meta

from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools.base import (
    MAX_STEP_OUTPUT,
    CallDescription,
    CallRefused,
    ToolContext,
)
from codriver.bridge.harness.tools.files import DESCRIPTIONS, FileTool, build_diff
from codriver.bridge.harness.tools.overwrite_guard import (
    BOM,
    check_placeholders,
    decode_file,
    preserve_format,
)
from codriver.prompts import render_prompt
from codriver.sandbox.output import truncate_middle
from codriver.sandbox.protocol import FileError

MAX_EDITED_BYTES = 8 << 20
MAX_SHOWN_MATCHES = 5
MAX_SHOWN_LINES = 12
MAX_SHOWN_LINE_LENGTH = 300
# Only this many lines, those that share the most words, are compared character by character.
MAX_COMPARED_LINES = 200


class EditFile(FileTool, frozen=True):
    name = "edit_file"
    description = DESCRIPTIONS[name]

    old_text: Annotated[str, Meta(min_length=1, description=DESCRIPTIONS["old_text"])]
    new_text: str

    def describe_call(self) -> CallDescription:
        removed = (f"-{line}" for line in self.old_text.splitlines())
        added = (f"+{line}" for line in self.new_text.splitlines())
        return CallDescription(self.path, "\n".join([*removed, *added]))

    async def prepare(self, context: ToolContext) -> Self:
        call = await super().prepare(context)
        await call._compute_edit(context)
        return call

    async def build_preview(self, context: ToolContext) -> str:
        return build_diff(context, *await self._compute_edit(context), self.path, self.path)

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        try:
            before, after = await self._compute_edit(context)
            await context.sandbox.write_file(self.path, after)
        except (CallRefused, FileError) as error:
            return self._build_error_record(context, error)
        diff = build_diff(context, before, after, self.path, self.path)
        return context.build_record(0, truncate_middle(diff, MAX_STEP_OUTPUT))

    async def _compute_edit(self, context: ToolContext) -> tuple[str, str]:
        """Returns the file's text before and after the edit, or raises CallRefused."""
        path = self.path
        try:
            data = await context.sandbox.read_bytes(path, limit=MAX_EDITED_BYTES + 1)
        except FileError as error:
            raise CallRefused(render_prompt("tools.unreadable", problem=error)) from None
        if len(data) > MAX_EDITED_BYTES:
            limit = MAX_EDITED_BYTES
            raise CallRefused(render_prompt("tools.edit_too_large", path=path, limit=limit))
        before = decode_file(path, data)
        check_placeholders(context.state, before, self.new_text)
        old_text = self.old_text.removeprefix(BOM).replace("\r\n", "\n")
        span = find_unique_span(before, old_text)
        if span is None:
            shown_text = context.sandbox.redactor.redact_text(before).replace("\r\n", "\n")
            raise CallRefused(_describe_mismatch(path, shown_text, old_text))
        after = replace_span(before, *span, self.new_text.removeprefix(BOM))
        if after == before:
            raise CallRefused(render_prompt("tools.edit_unchanged"))
        return before, after


def find_unique_span(text: str, old_text: str) -> tuple[int, int] | None:
    """Returns the span of the only match, counting overlaps. LF in `old_text` matches CRLF too."""
    pattern = re.compile(r"(?:\r\n|(?<!\r)\n)".join(map(re.escape, old_text.split("\n"))))
    match = pattern.search(text) if old_text else None
    return match.span() if match and not pattern.search(text, match.start() + 1) else None


def replace_span(text: str, start: int, end: int, new_text: str) -> str:
    """Gives `new_text` the line endings of the text that it replaces, or of the nearest line."""
    newline = text.find("\n", end) if "\n" in text[end:] else text.rfind("\n")
    ending = "\r\n" if text[max(0, newline - 1) : newline + 1] == "\r\n" else "\n"
    # The NUL completes the last line of both texts, and marks where the replacement ends.
    formatted = preserve_format(f"{text[start:end]}\0{ending}", f"{new_text}\0{ending}")
    return text[:start] + formatted.rpartition("\0")[0] + text[end:]


def _describe_mismatch(path: str, text: str, old_text: str) -> str:
    lines, old_lines = text.split("\n"), old_text.split("\n")
    starts = [match.start() for match in re.finditer(f"(?={re.escape(old_text)})", text)]
    if len(starts) > 1:
        first_indexes = [text.count("\n", 0, start) for start in starts[:MAX_SHOWN_MATCHES]]
        indexes = {index + shift for index in first_indexes for shift in (-1, 0, 1)}
        shown = _number_lines(lines, sorted(indexes))
        return render_prompt("tools.edit_many_matches", path=path, count=len(starts), lines=shown)
    anchor = max(old_lines[:MAX_SHOWN_LINES], key=lambda line: len(line.strip()))
    start = _find_nearest_line(lines, anchor) - old_lines.index(anchor)
    end = start + min(len(old_lines), MAX_SHOWN_LINES)
    shown = _number_lines(lines, range(start - 1, end + 1))
    return render_prompt("tools.edit_no_match", path=path, lines=shown)


def _find_nearest_line(lines: list[str], target: str) -> int:
    words, target = set(re.findall(r"\w+", target)), target.strip()[:MAX_SHOWN_LINE_LENGTH]

    def count_missing_words(index: int) -> int:
        return sum(word not in lines[index] for word in words)

    def get_similarity(index: int) -> float:
        line = lines[index].strip()[:MAX_SHOWN_LINE_LENGTH]
        return difflib.SequenceMatcher(None, line, target).ratio()

    candidates = sorted(range(len(lines)), key=count_missing_words)[:MAX_COMPARED_LINES]
    return max(candidates, key=get_similarity)


def _number_lines(lines: list[str], indexes: Iterable[int]) -> str:
    return "\n".join(
        f"{index + 1}\t{lines[index][:MAX_SHOWN_LINE_LENGTH]}"
        for index in indexes
        if 0 <= index < len(lines)
    )
