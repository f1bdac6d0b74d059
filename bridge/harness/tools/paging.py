"""Splits a file into the redacted pages that a model is shown."""

import codecs
from dataclasses import replace

from codriver.bridge.harness.state import FilePage, ToolCallRecord
from codriver.bridge.harness.tools.base import ToolContext
from codriver.prompts import render_prompt
from codriver.sandbox.output import truncate_middle

# Read past the end of a page, to find a secret that crosses it.
PAGE_LOOKAHEAD_BYTES = 1 << 16
SCAN_CHUNK_BYTES = 4 << 20
# The UTF-32 marks come first, because one of them starts with a UTF-16 mark.
WIDE_ENCODINGS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def build_page(
    context: ToolContext, path: str, offset: int, data: bytes
) -> tuple[FilePage, tuple[str, ...]]:
    """Returns the first page of `data`, which starts at `offset`, and the notes for the model."""
    redactor, size, end, notes = context.sandbox.redactor, context.page_size, len(data), []
    if end > size:
        end = data.rfind(b"\n", size // 2, size) + 1 or size
        # A split inside a UTF-8 sequence would show U+FFFD on both pages.
        while end > size - 3 and data[end] & 0xC0 == 0x80:
            end -= 1
        for match_start, match_end, _ in redactor.find_matches(data[: end + PAGE_LOOKAHEAD_BYTES]):
            if match_start < end < match_end:
                end = match_end
    redacted = redactor.redact_bytes(data[:end])
    text = redacted.decode(errors="replace")
    if offset == 0 and (encoding := _detect_wide_encoding(data)):
        notes.append(render_prompt("tools.wide_encoding", encoding=encoding))
    elif text.encode() != redacted:
        notes.append(render_prompt("tools.lossy"))
    if end < len(data):
        notes.append(render_prompt("tools.more", offset=offset + end))
    # With this limit, `truncate_middle` only replaces binary data.
    return FilePage(path, offset, offset + end, truncate_middle(text, len(text))), tuple(notes)


async def read_lines(
    context: ToolContext, path: str, start_line: int, line_count: int | None
) -> ToolCallRecord:
    """Returns one page of numbered lines. Raises FileError."""
    offset, lines_before = await _find_line_offset(context, path, start_line)
    lookbehind = min(offset, PAGE_LOOKAHEAD_BYTES)
    limit = lookbehind + context.page_size + PAGE_LOOKAHEAD_BYTES
    data = await context.sandbox.read_bytes(path, offset - lookbehind, limit)
    if len(data) <= lookbehind:
        return context.build_record(0, render_prompt("tools.past_end", count=lines_before))
    start = lookbehind
    # A page that starts inside a secret would show the rest of it.
    for match_start, match_end, _ in context.sandbox.redactor.find_matches(data):
        if match_start < start < match_end:
            start_line -= data.count(b"\n", match_start, start)
            start = match_start
    data, offset = data[start:], offset - lookbehind + start
    size = _measure_lines(data, line_count, context.page_size - len(str(start_line)))
    page, notes = build_page(replace(context, page_size=size), path, offset, data)
    shown_data = data[: page.end - offset]
    if len(shown_data) < len(data) and shown_data.endswith(b"\n"):
        next_line = start_line + shown_data.count(b"\n")
        notes = (*notes[:-1], render_prompt("tools.more_lines", line=next_line))
    lines = enumerate(page.text.removesuffix("\n").split("\n"), start_line)
    output = "\n".join(f"{number}\t{line}" for number, line in lines)
    return context.build_record(0, output, notes=notes, page=page)


async def _find_line_offset(context: ToolContext, path: str, line: int) -> tuple[int, int]:
    """Returns the offset of `line`, or the file's size, and the number of lines before it."""
    offset, newline_count, is_line_open = 0, 0, False
    while newline_count < line - 1:
        if not (chunk := await context.sandbox.read_bytes(path, offset, SCAN_CHUNK_BYTES)):
            return offset, newline_count + is_line_open
        remaining_count = line - 1 - newline_count
        if (chunk_count := chunk.count(b"\n")) >= remaining_count:
            return offset + len(chunk) - len(chunk.split(b"\n", remaining_count)[-1]), line - 1
        offset, newline_count = offset + len(chunk), newline_count + chunk_count
        is_line_open = not chunk.endswith(b"\n")
    return 0, 0


def _measure_lines(data: bytes, max_count: int | None, page_size: int) -> int:
    """Returns the size of the first lines that fit in a page together with their numbers."""
    size = 0
    for count, line in enumerate(data.split(b"\n", page_size)[:max_count], 1):
        if size + len(line) + 8 * count > page_size:
            break
        size += len(line) + 1
    return size or page_size


def _detect_wide_encoding(data: bytes) -> str | None:
    for encoding, marks in WIDE_ENCODINGS.items():
        if data.startswith(marks):
            return encoding
    # Without a mark, mostly Latin UTF-16 has NUL in every other byte.
    even, odd = data[0:512:2], data[1:512:2]
    for encoding, low, high in (("UTF-16LE", even, odd), ("UTF-16BE", odd, even)):
        if 0 not in low and high.count(0) > len(high) // 2:
            return encoding
    return None
