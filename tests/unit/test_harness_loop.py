"""The loop, with a scripted model and an in-memory sandbox."""

import json
from functools import partial
from typing import Annotated
from unittest.mock import ANY

import msgspec
import pytest

from codriver.bridge.bench.baseline import build_baseline_config
from codriver.bridge.config import Settings
from codriver.bridge.harness import events
from codriver.bridge.harness.questions import answer_question, warm_up_model
from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.state import Paused, TaskState
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.tools import registry
from codriver.bridge.harness.tools.base import Tool
from codriver.bridge.harness.verification import completion, pipeline
from codriver.bridge.run_config import build_run_config
from codriver.errors import UsageError
from codriver.sandbox.protocol import CommandResult
from tests.support.memory_sandbox import MemorySandbox
from tests.support.scripted import (
    TruncatedResponse,
    make_error_response,
    make_shell_call,
    make_tool_call,
)
from tests.support.task_loop import (
    TaskLoop,
    get_not_run,
    make_fence,
    make_read_call,
    make_write_call,
)

NEVER_RAN = "[stopped — model described the task but never ran a tool]"
REMOVAL = make_fence("rm logs/a")
CONFIG = b"host=db\nport=80\n"
EDITED_CONFIG = "host=db\nport=81\n"


def make_result(lines):
    return CommandResult(exit_code=0, output="".join(f"{line}\n" for line in lines))


def list_workspace(sandbox):
    return make_result(sorted(path.removeprefix("/workspace/") for path in sandbox.files))


@pytest.fixture
async def loop(model):
    commands = {"ls": list_workspace, "id": make_result(["uid=0"]), "whoami": make_result(["root"])}
    commands["grep port app.conf"] = make_result(["port=80"])
    for digit in range(1, 8):
        commands[f"seq {digit}000 {digit}999"] = make_result(
            range(digit * 1000, digit * 1000 + 1000)
        )
    loop = TaskLoop(MemorySandbox(commands=commands), model)
    yield loop
    await loop.model.close()


async def test_nudge_after_a_stall_costs_no_turn(loop):
    result = await loop.run_task(
        make_shell_call("mkdir proj"),
        "Good. Let's proceed with the notes:",
        make_write_call("proj/notes.txt", "hi\n"),
        "DONE: wrote proj/notes.txt",
    )
    assert (result.outcome, result.summary) == ("done", "wrote proj/notes.txt")
    assert (result.iterations_used, result.nudges, result.tokens) == (3, 1, 5 * 18)
    assert result.changed == ["/workspace/proj", "/workspace/proj/notes.txt"]
    assert loop.hooks.get_events(events.Nudged) == [events.Nudged(ANY)]


async def test_task_without_a_tool_call_is_stopped(loop):
    result = await loop.run_task("First one makes a folder.", "It is made.", "DONE: made it")
    assert (result.summary, result.reason, result.steps) == (NEVER_RAN, "no_tool", [])


async def test_unknown_tool_error_lists_the_registered_tools(loop):
    result = await loop.run_task(
        make_tool_call("make_dir", path="a"), make_shell_call("mkdir a"), "The folder is made."
    )
    assert (
        loop.get_last_message(1).partition("edit_file")[0]
        == "[unknown tool make_dir] The tools are run_shell, write_file, read_file, "
    )
    assert (result.outcome, result.nudges) == ("done", 0)


async def test_leaked_calls_run_and_a_quoted_example_does_not(loop):
    leaked = f"<tool_call>{json.dumps(make_shell_call('echo one > a.txt'))}</tool_call>"
    example = (
        f"Both are written. For example, you could run:\n{make_fence('rm a.txt')}\nThat is all."
    )
    result = await loop.run_task(leaked, "write_file b.txt two", example)
    assert await loop.get_output("cat a.txt b.txt") == "one\ntwo"
    assert (result.outcome, len(result.steps)) == ("done", 2)


async def test_model_without_tools_gets_the_text_protocol(loop):
    loop.server.tools = False
    result = await loop.run_task(make_fence("whoami"), "DONE: root", task="who am I?")
    assert (result.outcome, result.summary, loop.get_last_message()) == (
        "done",
        "root",
        "exit=0\nroot",
    )
    for request in loop.server.requests:
        assert not request.get("tools") and "think" not in request
        assert {message["role"] for message in request["messages"]} <= {
            "system",
            "user",
            "assistant",
        }


async def test_default_prompt_is_short_and_append_only(loop):
    await loop.run_task(make_shell_call("echo a"), make_shell_call("id"), "DONE: looked")
    first, second, third = (request["messages"] for request in loop.server.requests)
    assert len(first) == 2 and len(json.dumps(first)) < 2500
    assert second[:2] == first and third[:4] == second


async def test_identical_adjacent_calls_run_once(loop):
    await loop.run_task(
        [
            make_shell_call("echo x >> f"),
            make_shell_call("echo  x  >> f"),
            make_shell_call("echo y >> f"),
        ],
        "DONE: ok",
    )
    assert await loop.get_output("cat f") == "x\ny\n"


async def test_repeated_failure_stops_the_task(loop):
    result = await loop.run_task(make_shell_call("cat nope"), make_shell_call("cat  nope"))
    assert (result.reason, result.iterations_used) == ("breaker", 2)
    assert result.summary.startswith(
        "[stopped — tool run_shell failed 2 consecutive times with identical arguments"
        " — stopping before the iteration budget burns]"
    )


@pytest.mark.parametrize("commands", [["ls"] * 3, ["ls", "pwd"] * 2, ["cat a", "cat b"] * 2])
async def test_repeated_calls_stop_the_task(loop, commands):
    result = await loop.run_task(*map(make_shell_call, commands))
    assert (result.reason, len(result.steps)) == ("breaker", len(commands))


async def test_the_last_turn_winds_down(loop):
    loop.config = build_run_config(Settings(review="off"))
    result = await loop.run_task(
        make_shell_call("touch a"), make_shell_call("touch b"), "So far a and b exist.", max_turns=3
    )
    assert "as it stands" in loop.get_last_message() and "DONE" not in loop.get_last_message()
    assert (result.reason, result.iterations_used, result.iteration_budget) == ("budget", 3, 3)


async def test_a_spent_budget_is_verified_if_the_checks_pass(loop):
    assert (await loop.run_task(make_shell_call("touch a"), max_turns=1)).reason == "budget"
    assert (
        await loop.run_task(make_shell_call("touch b"), checks=("cat b",), max_turns=1)
    ).outcome == "verified"


async def test_looping_model_is_verified_if_the_checks_pass(loop):
    result = await loop.run_task(*[make_shell_call("echo hi > a")] * 3, checks=("cat a",))
    assert result.outcome == "verified"


async def test_an_approval_is_stored_reloaded_and_used_once(loop):
    loop.hooks.is_ask_mode = True
    await loop.get_output("echo old > f")
    paused = await loop.run_task(
        make_read_call("f"), [make_shell_call("echo a >> g #\x1b[2K"), make_write_call("f", "b\n")]
    )
    assert (paused.preview, paused.state.turn_count) == ("echo a >> g #\\x1b[2K", 2)
    assert await loop.get_output("ls") == "f\n"
    state = msgspec.json.decode(msgspec.json.encode(paused.state), type=TaskState)
    second = await loop.resume_task(state, True)
    with pytest.raises(UsageError):
        await loop.resume_task(state, True)
    assert "-old\n+b" in second.preview and await loop.get_output("cat f g") == "old\na\n"
    loop.server.add_replies("DONE: replaced")
    result = await loop.resume_task(second.state, True)
    assert (result.outcome, result.iterations_used, await loop.get_output("cat f")) == (
        "done",
        3,
        "b\n",
    )


async def test_a_rejection_drops_the_rest_of_the_reply(loop):
    loop.hooks.is_ask_mode = True
    paused = await loop.run_task(
        [make_shell_call("touch a"), make_shell_call("touch b")], "BLOCKED: not allowed"
    )
    result = await loop.resume_task(paused.state, False, "too risky")
    assert "too risky" in loop.server.requests[-1]["messages"][-2]["content"]
    assert (result.outcome, await loop.get_output("ls")) == ("stopped", "")


async def test_approved_calls_count_toward_the_breaker(loop):
    loop.hooks.is_ask_mode = True
    outcome = await loop.run_task(make_shell_call("false"), make_shell_call("false"))
    while isinstance(outcome, Paused):
        outcome = await loop.resume_task(outcome.state, True)
    assert outcome.reason == "breaker"


async def test_a_timeout_is_a_failure_and_the_model_may_ask_for_longer(loop):
    slow = "echo begun; sleep 30"
    result = await loop.run_task(
        make_shell_call(slow, timeout=99), *["DONE: ok"] * 3, timeout=0.1, max_timeout=0.3
    )
    assert result.summary.startswith("[stopped — last command timed out")
    assert "timed out after 0.3 s" in loop.get_last_message(1)


async def test_read_file_returns_consecutive_pages(loop):
    await loop.sandbox.write_file("big", make_result(range(1, 4001)).output)
    await loop.run_task(make_read_call("big"), "DONE: read")
    first, _, note = loop.get_last_message().rpartition("\n")
    offset = int(note.rstrip("]").rpartition("=")[2])
    await loop.run_task(make_read_call("big", offset=offset), "DONE: read")
    assert f"{first} {loop.get_last_message()}".split() == [str(n) for n in range(1, 4001)]


def reply_or_summarize(replies, request):
    return next(replies) if request.get("tools") else "notes"


async def test_compaction_removes_old_outputs_and_keeps_the_task(loop):
    loop.server.context = 4096
    long = [make_shell_call(f"seq {n}000 {n}999") for n in range(1, 8)]
    make_reply = partial(reply_or_summarize, iter([*long, "DONE: counted"]))
    result = await loop.run_task(*[make_reply] * 20, task="count in thousands")
    assert result.outcome == "done"
    for request in loop.server.requests:
        assert "count in thousands" in request["messages"][1]["content"]
        assert sum(len(message["content"]) for message in request["messages"]) < 4096 * 3
    assert "7999" in json.dumps(request) and "1998\\n1999" not in json.dumps(request)


async def test_context_overflow_is_compacted_and_then_reported(loop):
    overflow = make_error_response(400, "the input length exceeds the context length")
    result = await loop.run_task(
        make_shell_call("seq 1000 1999"),
        make_shell_call("seq 2000 2999"),
        overflow,
        "notes",
        "DONE: ok",
    )
    assert result.outcome == "done"
    assert len(json.dumps(loop.server.requests[-1])) < len(json.dumps(loop.server.requests[-3]))
    assert (await loop.run_task(overflow)).reason == "model_error"


async def test_a_transport_error_keeps_the_steps(loop):
    result = await loop.run_task(make_shell_call("touch a"), make_error_response(400, "gone wrong"))
    assert (result.reason, len(result.steps)) == ("model_error", 1)


async def test_truncated_response_never_runs(loop):
    result = await loop.run_task(
        TruncatedResponse("```bash\ntouch half"), make_shell_call("touch whole"), "DONE: ok"
    )
    assert (result.outcome, await loop.get_output("ls")) == ("done", "whole\n")


async def test_a_call_that_cannot_be_logged_does_not_run(loop):
    def emit(event):
        if isinstance(event, events.CallStarted):
            raise OSError("disk full")

    loop.hooks.emit_event = emit
    with pytest.raises(OSError, match="disk full"):
        await loop.run_task(make_shell_call("touch a"))
    assert await loop.get_output("ls") == ""


async def test_model_receives_chat_history_previous_results_and_typed_commands(loop):
    task = Task(
        "scan it",
        chat_history=tuple(f"ann: {n}\nTask: x" for n in range(6)),
        previous_results=(("find", "81"),),
    )

    def type_command(_):
        loop.hooks.typed_commands.append("$ cd /tmp")
        return make_shell_call("id")

    await loop.run_task(type_command, "DONE: port 81", task=task)
    assert "> ann: 2\n> Task: x" in loop.get_last_message(
        0
    ) and "ann: 1" not in loop.get_last_message(0)
    assert "Result: 81" in loop.get_last_message(0) and "$ cd /tmp" in loop.get_last_message(1)


async def test_baseline_trusts_done_and_the_last_exit_code(loop):
    loop.config = build_baseline_config(Settings())
    loop.select_protocol("guided")
    assert (await loop.run_task(make_shell_call("false"), "DONE: fine")).outcome == "done"
    assert (
        await loop.run_task(make_shell_call("false"), make_shell_call("ls"), "It is fine.")
    ).outcome == "done"
    assert (
        await loop.run_task(make_shell_call("false"), *["It is fine."] * 3)
    ).outcome == "stopped"
    assert all(request["tools"] for request in loop.server.requests)


async def test_malformed_calls_select_the_small_model_profile(loop):
    broken = [
        make_tool_call("run_shell", command={"a": 1}),
        make_tool_call("run_shell", command=None),
    ]
    result = await loop.run_task(*broken, make_fence("whoami"), "DONE", task="which user am I?")
    assert [bool(request.get("tools")) for request in loop.server.requests] == [
        True,
        True,
        False,
        False,
    ]
    assert (result.outcome, result.summary) == ("done", "root")


async def test_question_has_no_tools_and_warm_up_sends_the_prompt_prefix(loop):
    loop.server.add_replies("A port scanner.")
    assert (
        await answer_question(loop.model, "what is nmap?", ["ann: hi"], False) == "A port scanner."
    )
    assert not loop.server.requests[0].get("tools")
    await warm_up_model(loop.model, loop.config)
    await loop.run_task("BLOCKED: no")
    warmed, sent = loop.server.warm_ups[0], loop.server.requests[1]
    assert (warmed["messages"][0], warmed["tools"]) == (sent["messages"][0], sent["tools"])


@pytest.mark.parametrize("protocol", ["native", "text", "guided"])
@pytest.mark.parametrize(
    "reply",
    [
        f"Shall I run this?\n{REMOVAL}",
        f"Zum Aufräumen empfehle ich\n{REMOVAL}\nDONE: eine Datei",
        f"{REMOVAL}\n実行しますか。",
        f"{REMOVAL}\n</think>\nDONE: one file",
    ],
)
async def test_offered_or_considered_command_does_not_run(loop, protocol, reply):
    format_call = loop.select_protocol(protocol)
    await loop.get_output("mkdir logs; touch logs/a")
    result = await loop.run_task(format_call("ls"), *[reply] * 4, task="what is in logs?")
    assert (await loop.get_output("ls"), len(result.steps)) == ("logs/a\n", 1)
    is_final = protocol == "native" or "DONE:" in reply
    assert result.outcome == ("done" if is_final else "unconfirmed")


@pytest.mark.parametrize(
    ("protocol", "reply", "expected_advice"),
    [
        ("text", f"Je le crée :\n{make_fence('touch a')}", "no other text"),
        ("text", f"{make_fence('touch a')}\nDONE: created", "no other text"),
        ("native", make_fence("touch a"), "tool call"),
        (
            "native",
            f"Now:\n<tool_call>{json.dumps(make_shell_call('touch a'))}</tool_call>",
            "tool call",
        ),
    ],
)
async def test_model_is_told_how_to_call_at_no_cost(loop, protocol, reply, expected_advice):
    format_call = loop.select_protocol(protocol)
    replies = format_call("id"), reply, format_call("touch b"), "DONE: created"
    result = await loop.run_task(*replies)
    assert "Nothing in that reply ran" in loop.get_last_message(
        2
    ) and expected_advice in loop.get_last_message(2)
    assert (result.outcome, result.iterations_used, await loop.get_output("ls")) == (
        "done",
        3,
        "b\n",
    )


@pytest.mark.parametrize(
    ("unsupported_call", "expected_names"),
    [
        (make_shell_call("rm a.log", workdir="build"), "command, timeout"),
        (make_shell_call("rm a.log", dry_run=True), "command, timeout"),
        (make_tool_call("write_file", path="a.log", content="new\n", append=True), "path, content"),
    ],
)
async def test_unknown_argument_is_refused(loop, unsupported_call, expected_names):
    await loop.get_output("mkdir build; echo old > a.log")
    result = await loop.run_task(make_read_call("a.log"), unsupported_call, "BLOCKED: no")
    assert await loop.get_output("cat a.log") == "old\n"
    assert expected_names in loop.get_last_message() and get_not_run(result) == [None, "refused"]


async def test_argument_without_effect_is_accepted(loop):
    await loop.run_task(
        make_shell_call("touch a", description="Create a", workdir=None), "DONE: ok"
    )
    assert await loop.get_output("ls") == "a\n"


@pytest.mark.parametrize(
    "replies",
    [
        [make_write_call("app.conf", "port=81\n")],
        [[make_read_call("app.conf"), make_write_call("app.conf", "port=81\n")]],
        [make_shell_call("grep port app.conf"), make_write_call("app.conf", "port=81\n")],
        [make_read_call("app.conf", offset=8), make_write_call("app.conf", "port=81\n")],
    ],
    ids=["unread", "same reply", "one line", "last page"],
)
async def test_unseen_file_is_shown_instead_of_replaced(loop, replies):
    await loop.sandbox.write_file("app.conf", CONFIG)
    result = await loop.run_task(*replies, *["DONE: changed"] * 3)
    assert await loop.sandbox.read_bytes("app.conf") == CONFIG
    assert "host=db\nport=80" in loop.get_last_message(len(replies)) and result.outcome == "stopped"


async def test_file_changed_during_approval_is_not_replaced(loop):
    await loop.sandbox.write_file("app.conf", CONFIG)
    loop.hooks.is_ask_mode = True
    paused = await loop.run_task(
        make_read_call("app.conf"), make_write_call("app.conf", EDITED_CONFIG), "BLOCKED: no"
    )
    await loop.get_output("echo user=ann >> app.conf")
    await loop.resume_task(paused.state, True)
    assert await loop.sandbox.read_bytes("app.conf") == CONFIG + b"user=ann\n"
    assert "user=ann" in loop.get_last_message()


async def test_long_file_is_replaced_only_after_its_last_page(loop):
    await loop.sandbox.write_file("long", "x" + "é" * 14_000)
    replies = (
        make_read_call("long"),
        make_write_call("long", "a"),
        make_write_call("long", "b"),
        make_write_call("long", "c"),
    )
    result = await loop.run_task(*replies, "DONE: ok")
    assert get_not_run(result) == [None, "refused", "refused", None]
    assert sum(loop.get_last_message(index).count("é") for index in (1, 2, 3)) == 14_000


@pytest.mark.parametrize(
    ("original", "content", "expected"),
    [
        (b"a=1\r\nb=2\r\n", "a=1\nb=3\nc=4\n", b"a=1\r\nb=3\r\nc=4\r\n"),
        (b"a=1\r\nb=2\nc=3\r\n", "a=1\nb=9\nc=3", b"a=1\r\nb=9\nc=3\r\n"),
        (b"\xef\xbb\xbfa=1\r\nb=2", "a=5\nb=2\n", b"\xef\xbb\xbfa=5\r\nb=2"),
        (b"a=1\rb=2\r", "a=1\nb=3\n", b"a=1\rb=3\r"),
    ],
)
async def test_line_endings_and_bom_survive_an_edit(loop, original, content, expected):
    await loop.sandbox.write_file("f", original)
    await loop.run_task(make_read_call("f"), make_write_call("f", content), "DONE: changed")
    assert await loop.sandbox.read_bytes("f") == expected


@pytest.mark.parametrize(
    ("original", "content", "expected_cause"),
    [
        ("café=1\n".encode("cp1252"), "caf\ufffd=2\n", "not UTF-8"),
        ("порт=1\n".encode("cp1251"), "порт=2\n", "not UTF-8"),
        ("a=1\n".encode("utf-16-le"), "a=2\n", "not UTF-8"),
        (b"key=hunter2\na=1\n", "key=[secret KEY]\na=2\n", "stands for bytes"),
        (b"pin=4471\na=1\n", "pin=[redacted]\na=2\n", "stands for bytes"),
    ],
)
async def test_lossy_rewrite_is_refused(loop, original, content, expected_cause):
    await loop.sandbox.write_file("f", original)
    result = await loop.run_task(
        make_read_call("f"), make_write_call("f", content), *["DONE: changed"] * 3
    )
    assert await loop.sandbox.read_bytes("f") == original
    assert expected_cause in loop.get_last_message(2) and result.outcome == "stopped"


async def test_read_file_keeps_leading_whitespace(loop):
    await loop.sandbox.write_file("f", "\n  indented\n")
    await loop.run_task(make_read_call("f"), "DONE: read")
    assert loop.get_last_message() == "\n  indented"


async def test_reply_over_the_call_limit_runs_nothing(loop):
    result = await loop.run_task(
        [make_shell_call(f"touch {n}") for n in range(1000)], "BLOCKED: no", max_turns=2
    )
    assert (await loop.get_output("ls"), get_not_run(result)) == ("", ["refused"])
    assert "1000 calls, and the limit is 16" in loop.server.requests[1]["messages"][-2]["content"]


async def test_dropped_duplicates_are_reported(loop):
    await loop.run_task([make_shell_call("echo x >> f")] * 3, "DONE: ok")
    assert "2 identical calls" in loop.get_last_message()


async def test_rejected_call_is_never_started(loop):
    loop.hooks.is_ask_mode = True
    paused = await loop.run_task(
        [make_shell_call("rm -rf a"), make_shell_call("touch b")], "BLOCKED: no"
    )
    result = await loop.resume_task(paused.state, False)
    assert not loop.hooks.get_events(events.CallStarted)
    assert [event.step for event in loop.hooks.get_events(events.CallFinished)] == result.steps
    assert get_not_run(result) == ["rejected", "skipped"]


async def test_paused_write_without_the_newer_fields_resumes(loop):
    await loop.get_output("echo old > f")
    pending_call = make_write_call("f", "new\n") | {"id": "call00000"}
    stored = {
        "task": {"text": "replace f"},
        "budget": 8,
        "turns": 1,
        "start": "/workspace",
        "messages": [
            {"role": "user", "content": "Task: replace f"},
            {"role": "assistant", "content": "", "calls": [pending_call]},
        ],
        "pending": [pending_call],
        "awaiting": "/workspace/f",
    }
    loop.server.add_replies("DONE: replaced")
    result = await loop.resume_task(msgspec.convert(stored, TaskState), True)
    assert (result.outcome, await loop.get_output("cat f")) == ("done", "new\n")


async def test_server_that_refuses_tools_gets_the_text_protocol(loop):
    refusal = make_error_response(400, "scripted does not support tools")
    result = await loop.run_task(refusal, make_fence("whoami"), "DONE: root")
    assert (result.outcome, result.iterations_used) == ("done", 2)
    assert [bool(request.get("tools")) for request in loop.server.requests] == [True, False, False]


class CountBytes(Tool, frozen=True):
    name = "count_bytes"
    description = "Count the bytes of a file."

    path: Annotated[str, msgspec.Meta(description="The file.")]

    async def execute(self, context):
        return context.build_record(0, str(len(await context.sandbox.read_bytes(self.path))))


async def test_tool_needs_only_a_class_and_a_registration(loop, monkeypatch):
    monkeypatch.setattr(registry, "TOOLS", [*registry.TOOLS, CountBytes])
    await loop.sandbox.write_file("f", "x" * 137)
    loop.hooks.is_ask_mode = True
    paused = await loop.run_task("count_bytes f", "DONE: 137 bytes")
    assert (paused.tool, paused.preview) == ("count_bytes", 'count_bytes {"path":"f"}')
    result = await loop.resume_task(paused.state, True)
    assert (result.outcome, loop.get_last_message()) == ("done", "137")
    assert loop.server.requests[0]["tools"][-1]["function"]["parameters"] == {
        "type": "object",
        "properties": {"path": {"type": "string", "description": "The file."}},
        "required": ["path"],
    }


@pytest.mark.parametrize("protocol", ["native", "guided"])
async def test_verifier_needs_only_a_function_and_a_registration(loop, protocol):
    async def verify_no_temporary_files(context):
        if await context.sandbox.stat_files(["a.tmp"], "/workspace"):
            return Verdict(Reason.UNSUPPORTED, "a.tmp remains", nudge="Remove a.tmp.")
        return None

    format_call = loop.select_protocol(protocol)
    pipeline.VERIFIERS.insert(
        pipeline.VERIFIERS.index(completion.verify_finished), verify_no_temporary_files
    )
    try:
        result = await loop.run_task(
            format_call("touch a.tmp"), "DONE: ok", format_call("rm a.tmp"), "DONE: ok"
        )
    finally:
        pipeline.VERIFIERS.remove(verify_no_temporary_files)
    assert (result.outcome, result.nudges, loop.get_last_message(2)) == ("done", 1, "Remove a.tmp.")


async def test_first_stop_is_final_before_a_task_and_during_a_pause(loop):
    loop.hooks.is_ask_mode = True
    loop.server.add_replies(make_shell_call("touch a"))
    new_runner, paused_runner = loop.create_runner(), loop.create_runner()
    paused = await paused_runner.run_task(Task("create a"))
    for runner in (new_runner, paused_runner):
        runner.stop_task(Reason.PERSON, "first")
        runner.stop_task(Reason.INTERRUPTED, "second")
    assert (await new_runner.run_task(Task("create a"))).summary == "[stopped — first]"
    assert (await paused_runner.resume_task(paused.state, True)).summary == "[stopped — first]"
    assert (loop.sandbox.executed, len(loop.server.requests)) == ([], 1)
    with pytest.raises(RuntimeError, match="FINISHED to RUNNING"):
        await new_runner.run_task(Task("create a"))
