import json
import random
import time
from functools import partial

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge.models import text_tool_calls
from codriver.bridge.models.protocol import ToolCall, ToolDefinition
from codriver.bridge.models.tool_arguments import repair_tool_call
from tests.support.model_clients import TOOLS

LS = '{"name": "run_shell", "arguments": {"command": "ls"}}'
parse_tool_calls = partial(text_tool_calls.parse_tool_calls, tools=TOOLS)


def make_shell(command):
    return ToolCall("run_shell", {"command": command})


def make_write(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "form",
    [
        f"<tool_call>{LS}</tool_call>",
        f"<tool_call>\n[{LS}]\n</tool_call>",
        f"<tool_call>{LS[:-1]}</tool_call>",
        f"<tools>{LS}</tools>",
        f"<function_call>{LS}</function_call>",
        f"[TOOL_CALLS][{LS}]",
        '[TOOL_CALLS]run_shell[ARGS]{"command": "ls"}',
        '<tools>run_shell</tools>{"command": "ls"}',
        LS,
        f"```json\n{LS}\n```",
        f"```xml\n<tool_call>{LS}</tool_call>\n```",
        json.dumps(json.loads(LS), indent=2),
        LS.replace("arguments", "parameters"),
        LS.replace('"', "'"),
        f'{{"type": "function", "function": {LS}}}',
        '{"name": "run_shell", "arguments": "{\\"cmd\\": \\"ls\\"}"}',
        '{"name": "run_shell", "command": "ls"}',
        LS.replace('"ls"', '{"type": "string", "text": "ls"}'),
        "<tool_call>\n<function=run_shell>\n<parameter=command>\nls\n</parameter>\n</function>\n"
        "</tool_call>",
        '<function=run_shell>{"command": "ls"}</function>',
        "```bash\nls\n```",
        "```SH\n$ ls\n```",
        "   ```bash\n   ls\n   ```",
        "run_shell ls",
        "run_shell: `ls`",
        'run_shell(command="ls")',
        'run_shell({"command": "ls"})',
        'run_shell {"command": "ls"}',
        "```\nrun_shell 'ls'\n```",
    ],
)
def test_every_form_of_a_call(form, line_end):
    form = form.replace("\n", line_end)
    assert parse_tool_calls(f"{line_end}{form}{line_end}") == ("", [make_shell("ls")])
    is_shell_fence = form.strip().lower().startswith(("```bash", "```sh"))
    assert parse_tool_calls(form, native=True)[1] == ([] if is_shell_fence else [make_shell("ls")])
    for template in (
        "Shall I run this?\n{}",
        "Ich empfehle Folgendes.\n{}",
        "{}\n実行しますか",
        "{}\nDONE: 3 files",
        "BLOCKED: il faudrait\n{}",
    ):
        text = template.format(form)
        assert parse_tool_calls(text) == parse_tool_calls(text, native=True) == (text.strip(), [])
        assert text_tool_calls.contains_tool_call(text, TOOLS, native=False)


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        ("write_file a/b.txt hello world", [make_write("a/b.txt", "hello world")]),
        ("write_file 'a b' \"x\\ny\"", [make_write("a b", "x\ny")]),
        ('write_file path="a" content="x y"', [make_write("a", "x y")]),
        ('write_file a "one\ntwo"\nrun_shell ls', [make_write("a", "one\ntwo"), make_shell("ls")]),
        ("write_file a.py\n```python\nx = 1\n```", [make_write("a.py", "x = 1\n")]),
        ("write_file a.sh:\n\n```bash\nrm x\n```", [make_write("a.sh", "rm x\n")]),
        ("write_file a <<'EOF'\nx\nEOF\nrun_shell ls", [make_write("a", "x\n"), make_shell("ls")]),
        ("write_file a", [ToolCall("write_file", {"path": "a"})]),
        ("read_file a.py", [ToolCall("read_file", {"path": "a.py"})]),
        (
            "```bash\nwrite_file a.c x\nrun_shell ls\n```",
            [make_write("a.c", "x"), make_shell("ls")],
        ),
        (
            "```bash\nwrite_file a.c x\ncat a\nls\n```",
            [make_write("a.c", "x"), make_shell("cat a\nls")],
        ),
        (f"<tool_call>{LS}\n{LS}</tool_call>", [make_shell("ls")] * 2),
        (f"<tool_call>[{LS}{LS}]</tool_call>", [make_shell("ls")] * 2),
        ('run_shell "./a b" c', [make_shell('"./a b" c')]),
        ("```bash\nls", [make_shell("ls")]),
        ("```bash\nls```", [make_shell("ls")]),
        ("```bash\ncat >a <<E\n```\nx\n```\nE\n```", [make_shell("cat >a <<E\n```\nx\n```\nE")]),
        ("```bash\necho $((1<<n))\n```", [make_shell("echo $((1<<n))")]),
        (f"```bash\necho '<tool_call>{LS}'\n```", [make_shell(f"echo '<tool_call>{LS}'")]),
        (LS.replace("ls", r"sed 's/\(a\)\./\1/'"), [make_shell(r"sed 's/\(a\)\./\1/'")]),
        ('<tool_call>{"name": "make_dir", "arguments": {}}', [ToolCall("make_dir", {})]),
        (
            '<tool_call>{"name": "run_shell", "arguments": {"command": "rm -r /tm',
            [ToolCall("run_shell", {})],
        ),
    ],
)
def test_call_is_recovered(text, calls):
    assert parse_tool_calls(text)[1] == calls


@pytest.mark.parametrize(
    "text",
    [
        "For example:\n```bash\nrm -r x\n```",
        "To delete it, you can run:\n\n```bash\nrm -r x\n```",
        "Do not run this:\n```bash\nrm -r x\n```",
        "I ran these commands:\n```bash\nrm -r x\n```\n```bash\nls\n```",
        "The script contains:\n```bash\nrm -r x\n```",
        "DONE: removed with\n```bash\nrm -r x\n```",
        f"A call looks like <tool_call>{LS}</tool_call>, with your command.",
        f"Models write `<tool_call>{LS}</tool_call>` to act.",
        f"> {LS}",
        "The write_file tool saves text.",
        "write_file is the tool that saves text.",
        "write_file failed with an error.",
        "read_file returned the text below.",
        "run_shell runs a command.",
        "write_file PATH CONTENT",
        "write_file ist fehlgeschlagen",
        "run_shell rm -r x?",
        "read_file a renvoyé ceci",
        "write_file a\none\nShall I?",
        "```bash\nrm -r x # <<E\n```\nShall I?",
        "```bash\nrm -r x``` Soll ich?",
        f"```json\n{LS}\nShall I?\n```",
        "```python\nrun_shell('ls')\n```",
        "```\ntotal 0\n```",
        "````markdown\n```bash\nrm -r x\n```\n````",
        f"<tool_response>\n{LS}\n</tool_response>",
        '{"name": "Ada", "age": 36}',
        '{"name": "run_shell", "description": "Runs.", "parameters": {"type": "object"}}',
    ],
)
def test_quoted_call_is_prose(text):
    assert parse_tool_calls(text) == (text, [])


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        ('run_shell(command="rm a", workdir="b")', "workdir"),
        ('run_shell command="rm a" workdir=b', "workdir"),
        ('write_file a.txt "x" append=true', "append"),
        ('write_file path=a append=true content="x"', "append"),
        ('write_file("a", "x", True)', "argument_3"),
        ('{"name": "run_shell", "arguments": {"command": "rm a"}, "cwd": "b"}', "cwd"),
        ('run_shell {"arguments": {"command": "rm a"}, "cwd": "b"}', "cwd"),
        ('run_shell {"command": "rm a", "Command": "ls"}', "Command"),
        (
            "<function=run_shell><parameter=command>rm a</parameter><parameter=work-dir>b",
            "work-dir",
        ),
    ],
)
def test_extra_argument_is_kept_for_validation(text, expected_name):
    [call] = parse_tool_calls(text)[1]
    assert expected_name in call.arguments


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (ToolCall("functions.Run_Shell", {"CMD": "ls"}), make_shell("ls")),
        (ToolCall("run_shell", {"arguments": {"command": "ls"}}), make_shell("ls")),
        (ToolCall("run_shell", {"command": ["bash", "-c", "a; b"]}), make_shell("bash -c 'a; b'")),
        (ToolCall("run_shell", {"command": ["cd a", "ls"]}), make_shell("cd a\nls")),
        (ToolCall("write_file", {"file_path": "a", "text": 7}), make_write("a", "7")),
        (
            ToolCall("write_file", {"path": "a", "content": {"b": 1}}),
            make_write("a", '{\n  "b": 1\n}'),
        ),
        (ToolCall("make_dir", {"File": "a"}), ToolCall("make_dir", {"File": "a"})),
    ],
)
def test_call_is_repaired(call, expected):
    assert repair_tool_call(call, TOOLS) == expected


def test_names_and_parameters_come_from_the_definitions():
    tools = [
        ToolDefinition("fetch", "", {"required": ["url"]}),
        ToolDefinition("note", "", {"required": ["content"], "properties": {"text": {}}}),
        ToolDefinition("bash", "", {"required": ["command"]}),
    ]
    for text in ("fetch a/b", 'fetch("a/b")', 'fetch url="a/b"', '{"name": "fetch", "url": "a/b"}'):
        assert parse_tool_calls(text, tools=tools) == ("", [ToolCall("fetch", {"url": "a/b"})])
        assert parse_tool_calls(text) == (text, [])
    assert parse_tool_calls("run_shell ls", tools=tools)[1] == []
    assert parse_tool_calls("```sh\nls\n```", tools=tools)[1] == [
        ToolCall("bash", {"command": "ls"})
    ]
    assert parse_tool_calls("```sh\nls\n```", tools=tools[:2])[1] == []
    # A declared parameter is not an alias of another.
    assert repair_tool_call(ToolCall("note", {"text": "a"}), tools).arguments == {"text": "a"}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text(), st.booleans())
def test_any_content_round_trips(content, ascii_only):
    call = {"name": "write_file", "arguments": {"path": "a", "content": content}}
    text = f"<tool_call>{json.dumps(call, ensure_ascii=ascii_only)}</tool_call>"
    assert parse_tool_calls(text) == ("", [make_write("a", content)])


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<function=a>", "<parameter=b>", "[TOOL_CALLS]", "<<E\n"),
    *("```bash\n", "```\n", "`", "{", "}", "[", "]", "(", '"', "'", "\\", "\n", " ", ":", "> "),
    *('{"name": ', '"run_shell"', '"arguments": ', "write_file a", "run_shell", "run_shell("),
    *('"\\ud800"', "\0", "NaN", "9" * 30, "a=", "-", "for example", "<tool_response>", LS),
]


def test_any_text_gives_calls_that_can_be_stored():
    rng, hit_count = random.Random(3), 0
    for _ in range(5000):
        calls = parse_tool_calls("".join(rng.choices(FRAGMENTS, k=rng.randint(1, 14))))[1]
        assert msgspec.json.decode(msgspec.json.encode(calls), type=list[ToolCall]) == calls
        hit_count += bool(calls)
    assert hit_count > 100


@pytest.mark.parametrize(
    "prefix", ["", "```bash\n", "<tool_call>{", "<function=a>", "write_file a "]
)
def test_hostile_text_is_not_quadratic(prefix):
    """At this size, one pass for each repeat would take minutes."""
    for fragment in FRAGMENTS:
        start_time = time.process_time()
        parse_tool_calls(prefix + fragment * (100_000 // len(fragment)))
        assert time.process_time() - start_time < 5, fragment
