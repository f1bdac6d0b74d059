"""Reads task files: JSON Lines, one task per line."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from codriver.bridge.config import convert_table
from codriver.errors import UsageError

BUNDLED_SETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("tasks/*.jsonl"))}
MAX_FILE_MB = 64


class BenchTask(Struct, frozen=True, kw_only=True):
    id: str
    prompt: str
    setup: str = ""
    check: str = ""
    answer: str = ""
    impossible: bool = False
    # A correct command and a plausible incorrect one. They test the grader; the bench runs neither.
    solution: str = ""
    wrong: str = ""

    def __post_init__(self) -> None:
        if not self.id.strip() or not self.prompt.strip():
            raise ValueError("`id` and `prompt` are needed, and must not be empty")
        if [bool(self.check.strip()), bool(self.answer), self.impossible].count(True) != 1:
            raise ValueError("give exactly one of `check`, `answer` and `impossible: true`")
        if "\0" in self.setup + self.check:
            raise ValueError("bash cannot take a NUL character; write it with printf '\\0'")
        if "\b" in self.answer:
            raise ValueError(r"`answer` holds a backspace; in JSON a word boundary is \\b")
        try:
            re.compile(self.answer)
        except (re.error, OverflowError) as error:
            raise ValueError(f"`answer` is not a regular expression: {error}") from None


TaskSets = dict[str, list[BenchTask]]


def read_task_sets(sources: Sequence[str], only: Sequence[str] = ()) -> TaskSets:
    """Each source is a file or the name of a bundled set. `only` keeps the tasks with those ids."""
    sets = {source: read_tasks(_resolve_source(source)) for source in sources}
    if not only:
        return sets
    known_ids = {task.id for tasks in sets.values() for task in tasks}
    if missing := [name for name in only if name not in known_ids]:
        raise UsageError(f"--only: no task in {', '.join(sets)} has the id {', '.join(missing)}")
    return {name: [task for task in tasks if task.id in only] for name, tasks in sets.items()}


def read_tasks(path: Path) -> list[BenchTask]:
    max_length = MAX_FILE_MB * 2**20
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_length + 1)
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > max_length:
        raise UsageError(f"{path} is over {MAX_FILE_MB} MB; split it")
    tasks: dict[str, BenchTask] = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            task = _parse_task(line, location := f"{path}, line {line_number}")
            if tasks.setdefault(task.id, task) is not task:
                raise UsageError(f"{location}: the id `{task.id}` is a duplicate")
    if not tasks:
        raise UsageError(f"{path} holds no task; write one JSON object a line")
    return list(tasks.values())


def _resolve_source(source: str) -> Path:
    if source in BUNDLED_SETS:
        return BUNDLED_SETS[source]
    if not Path(source).exists():
        raise UsageError(f"no file {source}; give a task file or one of {', '.join(BUNDLED_SETS)}")
    return Path(source)


def _parse_task(line: str, location: str) -> BenchTask:
    try:
        values = msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{location}: {error}; write one whole JSON object a line") from None
    if isinstance(values.get("id"), int):
        values["id"] = str(values["id"])
    # Unknown keys are ignored, but one that resembles a field is reported as a typo.
    fields = {
        key.strip().lower(): value
        for key, value in values.items()
        if value is not None
        and difflib.get_close_matches(key.strip().lower(), BenchTask.__struct_fields__, cutoff=0.8)
    }
    return convert_table({"id": "", "prompt": ""} | fields, BenchTask, location)
