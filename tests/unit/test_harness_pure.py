"""The harness without a model: parsers, verifiers, compaction, schemas and prompts."""

import subprocess
from pathlib import Path

import jinja2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge.harness.context.compaction import SummarizingCompactor
from codriver.bridge.harness.context.messages import estimate_tokens
from codriver.bridge.harness.result import Reason
from codriver.bridge.harness.shell_syntax import parse_commands
from codriver.bridge.harness.small_model import cookbook, task_analysis
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.tools import registry
from codriver.bridge.models.protocol import Message, ToolCall
from codriver.prompts import render_prompt


@pytest.mark.parametrize(
    ("task", "names"),
    [
        ("copy a.pdf to out/b.pdf.", {"a.pdf": "input", "out/b.pdf": "output"}),
        ("make a folder x, write n.md in it", {"x": "output", "n.md": "output"}),
        ("make run.sh executable", {"run.sh": "other"}),
        ("set the path in a.conf to /var/x.log", {"a.conf": "input", "/var/x.log": "other"}),
        ("do not create a.txt", {"a.txt": "other"}),
        ("scan example.com and 10.0.0.0/8 at http://h/a.php, e.g. 80/tcp", {}),
        ("rename *.htm to .html", {}),
        ("read 'my old notes.txt'", {"my old notes.txt": "input"}),
    ],
)
def test_file_roles_are_extracted_from_the_task(task, names):
    assert task_analysis.analyze_task(task).names == names


@pytest.mark.parametrize(
    ("line", "program", "script", "writes"),
    [
        ("sudo timeout 5 apt-get -y install x", "apt install", None, ()),
        ("git -C repo commit -m x", "git commit", None, ()),
        ("python3.11 -m pip install x 2>err", "pip install", None, ()),
        ("cd a && bash 't.sh' > out", "bash", "t.sh", ("out",)),
        ("cat <<EOF > f\nrm x\nEOF", "cat", None, ("f",)),
    ],
)
def test_simple_commands_are_parsed(line, program, script, writes):
    last = parse_commands(line)[-1]
    assert (last.program, last.script, last.writes) == (program, script, writes)


def test_only_whitespace_that_bash_ignores_is_ignored():
    def is_equivalent(a, b):
        return registry.get_call_key("run_shell", {"command": a}) == registry.get_call_key(
            "run_shell", {"command": b}
        )

    assert is_equivalent("ls  -l |wc\n", "ls -l | wc")
    assert not is_equivalent('echo "a  b"', 'echo "a b"')
    assert not is_equivalent("echo a\nls", "echo a ls")
    assert not is_equivalent("echo a'b'", "echo a 'b'")
    assert not is_equivalent("cat <<E\n  x\nE", "cat <<E\n    x\nE")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("abc ./'\"`$(){}|&;<>\n?,0-:DONE", min_size=1).filter(str.strip))
def test_any_text_can_be_looked_up_in_the_cookbook(text):
    assert len(cookbook.find_nearest_recipes(text)) <= 5


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=12), st.integers(0, 5000))
async def test_compaction_keeps_the_task_and_the_result_of_each_call(lengths, token_budget):
    messages = [Message("user", "the task")]
    for index, length in enumerate(lengths):
        call = ToolCall("run_shell", {"command": "x"}, str(index))
        messages += [Message("assistant", "", (call,)), Message("tool", "y" * length, answers=call)]
    state = TaskState(task=Task("the task"), turn_budget=8, messages=messages)
    compacted = (await SummarizingCompactor().compact_messages(state, token_budget, None)).messages
    assert compacted[0] == messages[0] and estimate_tokens(compacted) <= max(token_budget, 150) + 60
    assert [c for m in compacted for c in m.calls] == [m.answers for m in compacted if m.answers]
    assert compacted[-1].answers == call


def test_a_missing_variable_fails():
    with pytest.raises(jinja2.UndefinedError):
        render_prompt("loop.took_over")


def test_generated_schemas_match_release_0_1():
    text = {"type": "string"}
    timeout = {"type": "integer", "description": render_prompt("tools.run_shell_timeout")}
    offset = {"type": "integer", "description": render_prompt("tools.read_file_offset")}
    expected = [
        ("run_shell", {"command": text, "timeout": timeout}, ["command"]),
        ("write_file", {"path": text, "content": text}, ["path", "content"]),
        ("read_file", {"path": text, "offset": offset}, ["path"]),
    ]
    tools = registry.select_tools(is_basic=True).definitions
    for tool, (name, properties, required) in zip(tools, expected, strict=True):
        assert (tool.name, tool.description) == (name, render_prompt(f"tools.{name}"))
        schema = {"type": "object", "properties": properties, "required": required}
        assert repr(tool.parameters) == repr(schema)


def test_manual_lists_every_reason():
    manual = (Path(__file__).parents[2] / "docs/verdicts.md").read_text()
    assert [reason for reason in Reason if f"| `{reason}` |" not in manual] == []


def test_every_recipe_is_valid_bash_and_is_found_by_its_own_task():
    recipes = cookbook.load_recipes()
    script = "\n".join(recipe.command for recipe in recipes)
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert [r.task for r in recipes if r not in cookbook.find_nearest_recipes(r.task)] == []
    assert all(task_analysis.find_file_names(r.task) for r in recipes if r.sample)
