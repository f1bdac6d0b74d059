"""What a task added, changed and deleted, from its two checkpoints."""

import asyncio
import difflib

from msgspec import Struct

from codriver.bridge.room.events import FileChange
from codriver.bridge.room.workspace_browser import decode_text_file
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.snapshots.history import Snapshots
from codriver.sandbox.snapshots.manifest import FileVersions, ManifestEntry

MAX_FILE_BYTES = 1 << 20
MAX_DIFF_LINE_COUNT = 5000
# difflib takes quadratic time or worse. Past this product of line counts, a block is replaced.
MAX_COMPARISON_COUNT = 25_000_000
CONTEXT_LINE_COUNT = 3
FILE_TYPE_NAMES = {b"f": "file", b"d": "directory", b"l": "symbolic link", b"p": "FIFO"}


class FileDiff(Struct, frozen=True):
    change: FileChange
    # The hunks of a unified diff.
    lines: list[str]
    # What `lines` cannot show, such as a new mode.
    note: str


def describe_change(name: str, versions: FileVersions) -> FileChange:
    _, old, new = versions
    is_directory = (entry := new or old) and entry.metadata.is_directory
    kind = "changed" if old and new else "added" if new else "deleted"
    return FileChange(f"{name}/" if is_directory else name, kind)  # type: ignore[arg-type]


async def build_file_diff(
    snapshots: Snapshots, name: str, versions: FileVersions, redactor: Redactor
) -> FileDiff:
    path, old, new = versions
    change = describe_change(redactor.redact_text(name), versions)
    texts = [await _read_text(snapshots, path, entry, redactor) for entry in (old, new)]
    lines, notes = [], []
    if texts[0] is None or texts[1] is None:
        notes.append(f"No diff: binary, sparse, not saved or over {MAX_FILE_BYTES >> 20} MB.")
    else:
        lines = await asyncio.to_thread(compare_texts, texts[0], texts[1])
    if not lines or (old and new and old.metadata.access != new.metadata.access):
        descriptions = [_describe_entry(entry) for entry in (old, new) if entry]
        notes.append(redactor.redact_text(" → ".join(descriptions)))
    if len(lines) > MAX_DIFF_LINE_COUNT:
        notes.append(f"Only the first {MAX_DIFF_LINE_COUNT} of {len(lines)} lines are shown.")
    return FileDiff(change, lines[:MAX_DIFF_LINE_COUNT], " ".join(notes))


def compare_texts(old_text: str, new_text: str) -> list[str]:
    old, new = _split_lines(old_text), _split_lines(new_text)
    start = max(0, _count_equal_lines(old, new) - CONTEXT_LINE_COUNT)
    old, new = old[start:], new[start:]
    end = max(0, _count_equal_lines(old[::-1], new[::-1]) - CONTEXT_LINE_COUNT)
    old, new = old[: len(old) - end], new[: len(new) - end]
    groups = [[("replace", 0, len(old), 0, len(new))]]
    if len(old) * len(new) <= MAX_COMPARISON_COUNT:
        matcher = difflib.SequenceMatcher(None, old, new)
        groups = list(matcher.get_grouped_opcodes(CONTEXT_LINE_COUNT))
    lines = []
    for group in groups:
        old_range = _format_range(start + group[0][1], start + group[-1][2])
        new_range = _format_range(start + group[0][3], start + group[-1][4])
        lines.append(f"@@ -{old_range} +{new_range} @@")
        for tag, old_start, old_end, new_start, new_end in group:
            lines += [(" " if tag == "equal" else "-") + it for it in old[old_start:old_end]]
            lines += ["+" + it for it in new[new_start:new_end] if tag != "equal"]
    return [part for line in lines for part in line.split("\n")]


def _split_lines(text: str) -> list[str]:
    *lines, remainder = text.split("\n")
    return [*lines, f"{remainder}\n\\ No newline at end of file"] if remainder else lines


def _count_equal_lines(old: list[str], new: list[str]) -> int:
    unequal = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))


def _format_range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


async def _read_text(
    snapshots: Snapshots, path: bytes, entry: ManifestEntry | None, redactor: Redactor
) -> str | None:
    if not entry or not entry.metadata.has_content:
        return ""
    if entry.unsaved_reason or entry.extents or entry.metadata.size > MAX_FILE_BYTES:
        return None
    return decode_text_file(await snapshots.read_content(path, entry), redactor)


def _describe_entry(entry: ManifestEntry) -> str:
    metadata = entry.metadata
    _, mode, user, group = metadata.access.decode().split()
    text = FILE_TYPE_NAMES.get(metadata.file_type, "special file")
    if metadata.link_target:
        return f"{text} to {metadata.link_target.decode(errors='backslashreplace')}"
    size = f" of {metadata.size} bytes" if metadata.file_type == b"f" else ""
    return f"{text}{size} (mode {mode}, owner {user}:{group})"
