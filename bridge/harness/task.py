"""A task, and the parsing and validation of its text for every interface."""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field

from codriver.errors import UsageError

MAX_TASK_LENGTH = 100_000
MAX_INSTRUCTIONS_BYTES = 32_000
CHECK_LINE = re.compile(r"\s*check[ \t]*[:\uff1a](.*)", re.IGNORECASE)
# ` -- ` before a check ends a line too, for interfaces whose messages have only one.
LINE_END = re.compile(r"\n|[ \t]--[ \t]++(?=check[ \t]*[:\uff1a])|\Z", re.IGNORECASE)
FENCED_BLOCK = re.compile(r"^[ \t]*+(`{3,}+)[^`\n]*+\n.*?^[ \t]*+\1", re.MULTILINE | re.DOTALL)


class EarlierTask(Struct, frozen=True):
    number: int
    text: str
    outcome: str
    summary: str


class Task(Struct, frozen=True):
    text: str
    checks: tuple[str, ...] = ()
    # "name: text" lines from members who may give tasks.
    chat_history: tuple[str, ...] = field(default=(), name="talk")
    # The last few tasks, each with its summary.
    previous_results: tuple[tuple[str, str], ...] = field(default=(), name="earlier")
    # Facts for the model about the scope and the secrets.
    notes: tuple[str, ...] = ()
    # Oldest first. A capable model gets these as an index, in place of `previous_results`.
    earlier_tasks: tuple[EarlierTask, ...] = ()

    def __post_init__(self) -> None:
        if not all(command.strip() for command in self.checks):
            raise UsageError("`check:` needs a command, such as: check: test -s notes.txt")
        if not self.text.strip():
            raise UsageError('the task is empty; say what to do, such as "list the files here"')
        if len(self.text) > MAX_TASK_LENGTH:
            raise UsageError(
                f"the task is over {MAX_TASK_LENGTH} characters; put the details in a file"
            )


def parse_task(text: str | bytes, checks: Iterable[str] = ()) -> Task:
    """Returns the task in `text`, with its trailing `check:` lines added to `checks`.

    Raises UsageError for an invalid task, invalid UTF-8, or a `check:` line that other text
    follows. A task that consists of one line is never a check.
    """
    extra_checks = [decode_text(check, "a check") for check in checks]
    text = re.sub(r"\r\n?", "\n", decode_text(text, "the task").removeprefix("\ufeff"))
    # Splitting on blanked text keeps fenced content, such as a Makefile's `check:` target, intact.
    unfenced = FENCED_BLOCK.sub(lambda block: "`" * len(block[0]), text)
    spans, start = [], 0
    for separator in LINE_END.finditer(unfenced):
        if text[start : separator.start()].strip():
            spans.append(slice(start, separator.start()))
        start = separator.end()
    lines = [text[span] for span in spans]
    commands: list[str] = []
    while len(lines) > 1 and (check_line := CHECK_LINE.fullmatch(lines[-1])):
        commands.insert(0, check_line[1].strip())
        lines.pop()
    for line in filter(CHECK_LINE.match, lines if len(lines) > 1 else ()):
        raise UsageError(
            f"{line.strip()[:80]!r} is followed by other text; move each `check:` line to the end"
            " of the task, or put it in a ``` block if it is not a check"
        )
    task_text = text[: spans[len(lines) - 1].stop].strip() if lines else ""
    return Task(task_text, (*commands, *extra_checks))


def read_instructions(path: Path | None) -> str:
    """Returns the standing instructions in `path`. Raises UsageError for an unusable file."""
    if path is None:
        return ""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_INSTRUCTIONS_BYTES + 1)
    except OSError as error:
        raise UsageError(f"instructions: cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_INSTRUCTIONS_BYTES:
        raise UsageError(f"instructions: {path} is over {MAX_INSTRUCTIONS_BYTES:,} bytes")
    text = decode_text(data, f"instructions: {path}")
    return "\n".join(text.removeprefix("\ufeff").splitlines()).strip()


def decode_text(text: str | bytes, description: str) -> str:
    """Raises UsageError unless `text` is UTF-8. Invalid bytes in argv arrive as lone surrogates."""
    try:
        decoded = (text.encode() if isinstance(text, str) else text).decode()
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise UsageError(
            f"{description} is not valid UTF-8 at offset {error.start};"
            " convert it, such as with `iconv -f CP1252 -t UTF-8`"
        ) from None
    if "\0" in decoded:
        raise UsageError(
            f"{description} contains a NUL character; if it is UTF-16, save it as UTF-8"
        )
    return decoded
