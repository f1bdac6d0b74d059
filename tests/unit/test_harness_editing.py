"""`edit_file`, and `read_file` by lines and in other encodings."""

import re

import pytest

from codriver.bridge.harness.tools import paging
from tests.support.memory_sandbox import MemorySandbox
from tests.support.scripted import make_tool_call
from tests.support.task_loop import TaskLoop, make_read_call, make_write_call

NUMBERED = "".join(f"line {number}\n" for number in range(1, 5001))


@pytest.fixture
async def loop(model):
    task_loop = TaskLoop(MemorySandbox(), model)
    yield task_loop
    await task_loop.model.close()


def make_edit_call(old_text, new_text, path="f"):
    return make_tool_call("edit_file", path=path, old_text=old_text, new_text=new_text)


async def run_call(loop, data, call):
    loop.sandbox.store_file("f", data)
    return (await loop.run_task(call, "BLOCKED: enough")).steps[0]


@pytest.mark.parametrize(
    ("before", "old_text", "new_text", "after"),
    [
        ("a\nb\nc\n", "b", "x\ny", "a\nx\ny\nc\n"),
        ("a\r\nb\r\nc", "b", "x\ny", "a\r\nx\r\ny\r\nc"),
        ("a\r\nb\r\nc", "c", "c\nd\n", "a\r\nb\r\nc\r\nd\r\n"),
        ("a\r\nb\r\nc\r\n", "\nb\nc", "\nc", "a\r\nc\r\n"),
        ("a\r\nb\r\n", "a\r\nb", "b\r\na", "b\r\na\r\n"),
        ("a\r\nb\nc\r\nd\n", "a\nb\nc\n", "a\nB\nc\n", "a\r\nB\nc\r\nd\n"),
        ("\ufeffa\r\n", "a", "é", "\ufeffé\r\n"),
        ("\ufeffa\n", "\ufeffa\n", "", "\ufeff"),
        ("x = (1)\n", "(1)", r"\1 $&", "x = \\1 $&\n"),
    ],
)
async def test_edit_keeps_every_other_byte(loop, before, old_text, new_text, after):
    assert (await run_call(loop, before, make_edit_call(old_text, new_text))).exit_code == 0
    assert loop.sandbox.load_file("f").decode() == after


@pytest.mark.parametrize(
    ("data", "call", "expected"),
    [
        (b"a\n    total = x + 1\nb\n", make_edit_call("total = x+1", ""), "2\t    total = x + 1"),
        (b"x\n1\n2\n3\nx\n", make_edit_call("x", "y"), "2 times"),
        (b"aaa", make_edit_call("aa", "b"), "2 times"),
        (b"a", make_edit_call("a", "a"), "the same"),
        (b"a", make_edit_call("", "b"), "bad arguments"),
        (b"caf\xe9 a", make_edit_call(" a", " b"), "not UTF-8"),
        (b"a", make_edit_call("a", "[secret PASS]"), "[secret PASS], which"),
        (b"a", make_edit_call("a", "b", "/etc/passwd"), "Access denied"),
        (b"a", make_edit_call("a", "b", "~/.ssh/config"), "Access denied"),
        (b"a", make_edit_call("a", "b", "missing"), "No such file"),
    ],
)
async def test_a_refused_edit_names_the_cause_and_changes_nothing(loop, data, call, expected):
    step = await run_call(loop, data, call)
    assert (step.not_run, loop.sandbox.load_file("f")) == ("refused", data)
    assert expected in step.output


async def test_edit_is_previewed_as_a_diff_and_applies_to_the_current_file(loop):
    loop.sandbox.store_file("f", NUMBERED)
    loop.hooks.is_ask_mode = True
    paused = await loop.run_task(make_edit_call("line 4000\n", "changed\n"), "BLOCKED: enough")
    assert "@@ -3997,7 +3997,7 @@" in paused.preview and "-line 4000\n+changed" in paused.preview
    loop.sandbox.store_file("f", f"added\n{NUMBERED}")
    result = await loop.resume_task(paused.state, True)
    assert "@@ -3998,7 +3998,7 @@" in result.steps[0].output
    assert loop.sandbox.load_file("f").decode() == "added\n" + NUMBERED.replace(
        "line 4000", "changed"
    )


@pytest.mark.parametrize(
    "call",
    [make_edit_call("end", "END"), make_edit_call("ned", ""), make_read_call("f", start_line=3)],
)
async def test_no_line_of_a_secret_is_shown(loop, call):
    await loop.sandbox.set_secrets({"KEY": "first-half\nsecond-half"})
    step = await run_call(loop, "start\nfirst-half\nsecond-half\nend\n", call)
    assert "half" not in step.output and "[secret KEY]" in step.output


@pytest.mark.parametrize(
    ("data", "arguments", "expected"),
    [
        ("a\nb\nc", {"start_line": 2}, "2\tb\n3\tc"),
        (
            "a\n\nc\n",
            {"line_count": 2},
            "1\ta\n2\t\n[the file goes on: read_file with start_line=3]",
        ),
        ("a\nb\n", {"start_line": 2, "line_count": 1}, "2\tb"),
        ("a\nb\n", {"start_line": 3}, "[the file has only 2 lines]"),
        ("a\nb", {"start_line": 9}, "[the file has only 2 lines]"),
        ("", {"start_line": 1}, "[the file has only 0 lines]"),
    ],
)
async def test_read_file_numbers_lines(loop, data, arguments, expected):
    await run_call(loop, data, make_read_call("f", **arguments))
    assert loop.get_last_message() == expected


async def test_numbered_pages_cover_a_file_and_allow_its_replacement(loop, monkeypatch):
    monkeypatch.setattr(paging, "SCAN_CHUNK_BYTES", 1000)
    loop.sandbox.store_file("f", NUMBERED[: NUMBERED.index("line 1501")])

    def read_next_page(request):
        match = re.search(r"start_line=(\d+)", request["messages"][-1]["content"])
        return make_read_call("f", start_line=int(match[1])) if match else make_write_call("f", "x")

    first_call = make_read_call("f", start_line=1)
    result = await loop.run_task(first_call, *[read_next_page] * 3, "BLOCKED: enough")
    lines = "\n".join(step.output for step in result.steps[:-1]).split("\n")
    assert lines == [f"{number}\tline {number}" for number in range(1, 1501)]
    assert loop.sandbox.load_file("f") == b"x"


@pytest.mark.parametrize(
    ("encoding", "hint"),
    [(name, name) for name in ("UTF-16", "UTF-32", "UTF-16LE", "UTF-16BE")]
    + [("GBK", "ENCODING"), ("CP1251", "ENCODING")],
)
@pytest.mark.parametrize("arguments", [{}, {"start_line": 1}])
async def test_read_file_suggests_iconv_for_another_encoding(loop, encoding, hint, arguments):
    data = ("the user is Иван\n" * 20).encode(encoding)
    await run_call(loop, data, make_read_call("f", **arguments))
    assert f"iconv -f {hint} -t UTF-8" in loop.get_last_message()
