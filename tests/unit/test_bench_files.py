import json

import pytest

from codriver.bridge.bench import task_file
from codriver.bridge.bench.task_file import BUNDLED_SETS, BenchTask, read_task_sets, read_tasks
from codriver.errors import UsageError

GOOD = '{"id": "a", "prompt": "say hi", "answer": "hi"}'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tasks.jsonl"


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{GOOD}\r\n",
        f"\n  \n  {GOOD}  \n\n",
        '{"ID": "a", "Prompt": "say hi", "ANSWER": "hi"}',
        '{"id": "a", "prompt": "say hi", "answer": "hi", "check": null, "impossible": false}',
        '{"id": "a", "prompt": "say hi", "answer": "hi", "category": "talk"}',
    ],
)
def test_formatting_variants_parse_identically(path, text):
    path.write_bytes(text.encode())
    assert read_tasks(path) == [BenchTask(id="a", prompt="say hi", answer="hi")]


def test_a_line_separator_inside_a_string_does_not_end_the_line(path):
    path.write_text('{"id": 7, "prompt": "a\u2028b", "impossible": true}')
    assert read_tasks(path) == [BenchTask(id="7", prompt="a\u2028b", impossible=True)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": "b",', "one whole JSON object"),
        ("[1]", "one whole JSON object"),
        ('{"id": ' + "[" * 100_000, "one whole JSON object"),
        ('{"id": "b", "answer": "x"}', "`prompt`"),
        ('{"id": "b", "prompt": " ", "answer": "x"}', "must not be empty"),
        ('{"id": "b", "prompt": "p"}', "exactly one of"),
        ('{"id": "b", "prompt": "p", "check": "true", "impossible": true}', "exactly one of"),
        ('{"id": "b", "prompt": "p", "answer": "("}', "not a regular expression"),
        (r'{"id": "b", "prompt": "p", "answer": "\b7\b"}', "word boundary"),
        (r'{"id": "b", "prompt": "p", "check": "\u0000"}', "NUL"),
        ('{"id": "b", "prompt": "p", "check": ["true"]}', "check is"),
        ('{"id": "b", "prompt": "p", "answer": "x", "setpu": ":"}', "did you mean `setup`"),
        (GOOD, "is a duplicate"),
    ],
    ids=lambda value: value[:50],
)
def test_a_bad_task_is_named_by_its_line(path, line, cause):
    path.write_text(f"{GOOD}\n\n{line}\n")
    with pytest.raises(UsageError, match=f"tasks.jsonl, line 3: .*{cause}"):
        read_tasks(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"\n", "holds no task"), (GOOD.encode("utf-16"), "UTF-8"), (b" " * 2**21, "over 1 MB")],
    ids=["empty", "utf-16", "huge"],
)
def test_a_bad_file_is_refused(path, monkeypatch, data, cause):
    monkeypatch.setattr(task_file, "MAX_FILE_MB", 1)
    path.write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_tasks(path)


def test_only_picks_tasks_across_sets(path):
    path.write_text(GOOD)
    sets = read_task_sets(["supplied", str(path)], only=["a", "whoami"])
    assert [[task.id for task in tasks] for tasks in sets.values()] == [["whoami"], ["a"]]
    with pytest.raises(UsageError, match="has the id b"):
        read_task_sets([str(path)], only=["a", "b"])


def test_an_unknown_set_lists_the_bundled_ones():
    with pytest.raises(UsageError, match="frozen-2, frozen, own, supplied"):
        read_task_sets(["suplied"])


def test_no_task_is_in_two_bundled_sets():
    lines = [line for path in BUNDLED_SETS.values() for line in path.read_text().splitlines()]
    for key in ("id", "prompt"):
        assert len({json.loads(line)[key] for line in lines}) == len(lines)
