import os

import pytest

from codriver.bridge.harness.task import Task, parse_task
from codriver.errors import UsageError

MAKEFILE_TASK = "add this:\n```make\ncheck:\n\tpytest -- check: x\n```"


@pytest.mark.parametrize(
    ("text", "expected_text", "expected_checks"),
    [
        (b"do it\ncheck: false\n", "do it", ("false",)),
        (
            "\ufeffmach es\r\n\r\n Check: test -s a\r\ncheck: true\r\n".encode(),
            "mach es",
            ("test -s a", "true"),
        ),
        ("fais-le\rCHECK : false", "fais-le", ("false",)),
        ("作成して\ncheck\uff1afalse", "作成して", ("false",)),
        ("do it -- check: ls -- a -- check: id", "do it", ("ls -- a", "id")),
        ("one\n\n  two\ncheck: id", "one\n\n  two", ("id",)),
        ("do it, then check: is it up?", "do it, then check: is it up?", ()),
        ("check: is it up?", "check: is it up?", ()),
        (f"{MAKEFILE_TASK}\ncheck: make check", MAKEFILE_TASK, ("make check",)),
    ],
)
def test_trailing_check_lines_become_checks(text, expected_text, expected_checks):
    assert parse_task(text) == Task(expected_text, expected_checks)
    assert parse_task(text, ["pwd"]) == Task(expected_text, (*expected_checks, "pwd"))


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("do it\ncheck: false\nthanks", "'check: false' is followed by other text"),
        ("check: false\nhazlo", "followed by other text"),
        ("do it -- check: false\ndanke\ncheck: true", "followed by other text"),
        ("do it\n```\ncheck: false\nunclosed", "followed by other text"),
        ("do it\ncheck:", "needs a command"),
        (" \n", "the task is empty"),
        pytest.param("x" * 100_001, "over 100000 characters", id="too long"),
        ("écris café".encode("cp1252"), "not valid UTF-8 at offset 0"),
        (os.fsdecode(b"write caf\xe9"), "not valid UTF-8 at offset 9"),
        ("do it".encode("utf-16"), "not valid UTF-8"),
        ("do it".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_invalid_task_is_refused(text, expected_error):
    with pytest.raises(UsageError, match=expected_error):
        parse_task(text)


def test_undecodable_check_is_refused():
    with pytest.raises(UsageError, match="a check is not valid UTF-8"):
        parse_task("do it", [os.fsdecode(b"test -e caf\xe9")])
