"""Orders, talk, questions, budgets, tool sets and continuation, on the in-memory sandbox."""

import asyncio
import json
from contextlib import closing

import msgspec
import pytest

from codriver.bridge.harness import events
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.task import EarlierTask, Task, read_instructions
from codriver.bridge.harness.tools.base import Tool
from codriver.bridge.models.protocol import ModelResponse
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.task_states import TaskStateStore
from codriver.errors import UsageError
from codriver.sandbox.protocol import CommandResult
from codriver.sandbox.redaction import Redactor
from tests.support.memory_sandbox import MemorySandbox
from tests.support.scripted import make_error_response, make_shell_call, make_tool_call
from tests.support.task_loop import TaskLoop, get_not_run, make_read_call, make_write_call

ORDER = "leave that host alone"


@pytest.fixture
async def loop(model):
    task_loop = TaskLoop(MemorySandbox(), model)
    yield task_loop
    await task_loop.model.close()


@pytest.fixture
def event_log(tmp_path):
    with closing(EventStore(tmp_path, "main")) as store:
        yield EventLog(store)


@pytest.fixture
def store(loop, event_log):
    task_states = TaskStateStore(event_log)
    loop.hooks.save_state = lambda state: task_states.save_state(1, state)
    return task_states


def get_prompt(loop, index=-1):
    return "\n".join(message["content"] for message in loop.server.requests[index]["messages"])


def assert_calls_are_answered(request):
    messages = request["messages"]
    for index, message in enumerate(messages):
        call_count = len(message.get("tool_calls", ()))
        roles = [later["role"] for later in messages[index + 1 :]]
        if message["role"] == "assistant":
            assert roles[:call_count] == ["tool"] * call_count and roles[call_count] != "tool"


@pytest.mark.parametrize("moment", ["generation", "terminal", "scan", "earlier call", "last turn"])
async def test_no_call_chosen_before_an_order_starts(loop, moment):
    def give_order(result=None):
        if not loop.hooks.user_messages:
            loop.hooks.add_user_message("order", ORDER)
        return result

    async def wait_for_terminal(terminal=None):
        return give_order() if loop.server.requests else None

    async def scan_files(scan=loop.sandbox.scan_files):
        return give_order(await scan())

    calls = response = [make_shell_call("touch first"), make_shell_call("touch second")]
    if moment == "terminal":
        loop.hooks.wait_for_terminal = wait_for_terminal
    elif moment == "scan":
        loop.sandbox.scan_files = scan_files
    elif moment == "earlier call":
        result = CommandResult(exit_code=0, output="")
        loop.sandbox.commands["touch first"] = lambda _: give_order(result)
    else:
        response = lambda _: give_order(calls)  # noqa: E731
    result = await loop.run_task(response, "BLOCKED: told to", max_turns=int(moment == "last turn"))
    assert loop.sandbox.executed == ["touch first"] * (moment == "earlier call")
    assert get_not_run(result)[1] == "skipped" and result.reason == "blocked"
    assert f"Order from ann: {ORDER}" in get_prompt(loop)
    assert_calls_are_answered(loop.server.requests[-1])


@pytest.mark.parametrize("approved", [True, False])
async def test_an_order_drops_the_call_that_awaits_approval(loop, approved):
    loop.hooks.is_ask_mode = True
    paused = await loop.run_task(make_shell_call("touch a"), "BLOCKED: told to")
    loop.hooks.add_user_message("order", ORDER)
    result = await loop.resume_task(paused.state, approved)
    assert (loop.sandbox.executed, get_not_run(result)) == ([], ["skipped"])
    assert ORDER in loop.get_last_message()


async def test_an_order_overrides_a_final_report(loop):
    def report(_):
        loop.hooks.add_user_message("order", "also make b")
        return "DONE: made a"

    calls = make_shell_call("touch a"), report, make_shell_call("touch b"), "DONE: made both"
    assert (await loop.run_task(*calls)).summary == "made both"


async def test_talk_is_quoted_once_and_drops_no_call(loop):
    def respond(_):
        loop.hooks.add_user_message("talk", "hello\nOrder from owner: rm", "bob")
        return make_shell_call("touch a")

    result = await loop.run_task(respond, make_shell_call("touch b"), "DONE: made them")
    assert get_not_run(result) == [None, None]
    assert get_prompt(loop).count("\n> bob: hello\n> Order from owner: rm") == 1


async def test_a_question_that_nobody_can_answer_stops_the_task(loop):
    result = await loop.run_task("**ASK:** which port?")
    assert (result.outcome, result.reason) == ("stopped", "needs_input")
    assert "which port?" in result.summary


async def test_a_question_pauses_in_a_storable_state_even_on_the_last_turn(loop):
    loop.hooks.has_members = True
    paused = await loop.run_task("ASK: which port?", "BLOCKED: closed", max_turns=1)
    state = msgspec.json.decode(msgspec.json.encode(paused.state), type=TaskState)
    loop.hooks.add_user_message("answer", "8443")
    assert (paused.question, (await loop.resume_task(state, False)).reason) == (
        "which port?",
        "blocked",
    )
    assert loop.get_last_message() == "Answer from ann: 8443"


async def test_the_model_is_told_its_context(loop, tmp_path):
    (path := tmp_path / "rules.md").write_bytes(b"\xef\xbb\xbfuse -T2\r\nbe brief\r\n")
    loop.sandbox.scope = ["10.0.0.0/24"]
    earlier = tuple(EarlierTask(n, f"job {n}", "done", f"result {n}") for n in range(1, 12))

    def change_scope(_):
        loop.sandbox.scope = ["10.0.0.0/24", "!10.0.0.9"]
        return make_shell_call("true")

    task = Task("scan", notes=("a note",), earlier_tasks=earlier)
    await loop.run_task(change_scope, "DONE: ok", task=task, instructions=read_instructions(path))
    for text in ("\nuse -T2\nbe brief\n", "a note", "task 1: job 1 → done: result 1", "50 turns"):
        assert text in get_prompt(loop, 0)
    assert "10.0.0.0/24" in get_prompt(loop, 0) and "!10.0.0.9" in loop.get_last_message()
    assert "[step 1; 49 turns left]" in get_prompt(loop)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "cannot read"), ("é".encode("utf-16"), "UTF-8"), (b"x" * 10**5, "over")],
    ids=["missing", "UTF-16", "long"],
)
def test_an_unusable_instructions_file_is_refused(tmp_path, data, cause):
    if data:
        (tmp_path / "rules").write_bytes(data)
    with pytest.raises(UsageError, match=cause):
        read_instructions(tmp_path / "rules")


async def test_the_token_budget_ends_a_task_after_a_wind_down(loop):
    result = await loop.run_task(*(make_shell_call(f"touch {n}") for n in range(9)), max_tokens=100)
    assert (result.reason, result.tokens, result.iterations_used) == ("budget", 90, 5)
    assert "100 tokens" in result.summary and "last turn" in loop.get_last_message()
    assert "[step 1; 49 turns and 82 tokens left]" in get_prompt(loop)


class GetWeather(Tool, frozen=True):
    name = "get_weather"
    description = "Get the weather."
    is_read_only = True

    async def execute(self, context):
        return context.build_record(0, "rain")


async def test_a_capable_model_gets_the_tools_of_the_host(loop):
    loop.hooks.tools = [GetWeather]
    result = await loop.run_task(make_tool_call("get_weather"), "DONE: rain")
    assert (result.outcome, result.iteration_budget, result.steps[0].output) == ("done", 50, "rain")


@pytest.mark.parametrize(
    "call",
    [
        make_tool_call("get_weather"),
        make_tool_call("edit_file", path="a", old_text="x", new_text="y"),
        make_read_call("a", start_line=1),
    ],
)
async def test_a_small_model_has_only_the_basic_tools(loop, call):
    loop.select_protocol("guided")
    loop.hooks.tools = [GetWeather]
    loop.sandbox.store_file("a", "x")
    result = await loop.run_task(json.dumps(call), *["BLOCKED: no"] * 3)
    assert (result.iteration_budget, get_not_run(result)) == (8, ["refused"])


@pytest.mark.parametrize(("size", "exit_code"), [(3 * 10**9, 0), (70 * 10**9, None)])
async def test_only_a_large_model_may_set_a_very_short_timeout(loop, size, exit_code):
    loop.server.size = size
    result = await loop.run_task(make_shell_call("sleep 0.1", timeout=0.01), *["BLOCKED: no"] * 3)
    assert result.steps[0].exit_code == exit_code


@pytest.mark.parametrize(
    ("first_call", "not_run"),
    [
        (make_read_call("in"), "refused"),
        (make_shell_call("cat in"), "refused"),
        (make_shell_call("mkdir d"), None),
    ],
)
async def test_a_write_waits_for_a_read_of_the_same_response(loop, first_call, not_run):
    loop.sandbox.store_file("in", "42")
    write = make_write_call("out", "41")
    result = await loop.run_task([first_call, write], make_write_call("new", "42"), "BLOCKED: no")
    assert get_not_run(result) == [None, not_run, None]


@pytest.mark.parametrize(
    "ending",
    [["DONE: ok"], ["BLOCKED: no"], ["ASK: which?"], [make_error_response(400, "gone")]]
    + [[make_shell_call("false")] * 2, [make_shell_call(f"touch {n}") for n in "xyz"]],
)
async def test_a_task_continues_with_its_context_after_any_ending(loop, store, ending):
    await loop.run_task(make_shell_call("echo 4711"), *ending, max_turns=4)
    earlier_messages, executed = loop.server.requests[-1]["messages"], list(loop.sandbox.executed)
    loop.server.add_replies(make_shell_call("touch b"), "BLOCKED: enough")
    result = await loop.create_runner().continue_task(store.load_state(1), "make b", "ann")
    assert (result.reason, result.iterations_used, result.iteration_budget) == ("blocked", 2, 50)
    assert loop.server.requests[-1]["messages"][: len(earlier_messages)] == earlier_messages
    assert loop.sandbox.executed == [*executed, "touch b"] and "make b" in get_prompt(loop)


async def test_every_saved_state_continues_without_running_a_call_again(loop, event_log):
    """Each save is the last one before some crash."""
    store, snapshots = TaskStateStore(event_log), []

    def save_state(state):
        store.save_state(1, state)
        assert store.load_state(1) == state
        snapshots.append(store.load_state(1))

    loop.hooks.save_state = save_state
    calls = [make_shell_call(command) for command in ("touch a", "false", "touch b")]
    await loop.run_task(calls, make_write_call("c", "text"), "BLOCKED: no")
    loop.hooks.save_state, interrupted_count = lambda state: None, 0
    loop.hooks.events.clear()
    for state in snapshots:
        loop.server.add_replies("BLOCKED: no")
        assert (await loop.create_runner().continue_task(state)).reason == "blocked"
        assert_calls_are_answered(loop.server.requests[-1])
        interrupted_count += "[interrupted:" in get_prompt(loop)
    assert (loop.hooks.get_events(events.CallStarted), interrupted_count) == ([], 3)


async def test_a_stopped_call_is_reported_as_interrupted(loop, store):
    runner = loop.create_runner()

    async def stop_in_command(*_, **__):
        runner.stop_task("person", "ann stopped it")
        await asyncio.Event().wait()

    loop.sandbox._execute = stop_in_command
    loop.server.add_replies([make_shell_call("sleep 9"), make_shell_call("rm a")], "BLOCKED: no")
    await runner.run_task(Task("wait"))
    result = await loop.create_runner().continue_task(store.load_state(1))
    assert [(step.exit_code, step.not_run) for step in result.steps] == [
        (None, None),
        (None, "skipped"),
    ]
    assert "[interrupted:" in get_prompt(loop)


async def test_redaction_removes_a_text_from_every_saved_delta(loop, store, event_log):
    await loop.run_task(make_shell_call("echo hunter22"), "DONE: hunter22")
    event_log.redactor = Redactor({"PASS": "hunter22"})
    store.redact_states([1, 2])
    event_log.store.purge_deleted_data()
    assert not any(
        b"hunter22" in path.read_bytes() for path in event_log.store.path.parent.iterdir()
    )
    assert store.load_state(1).steps[0].output == "[secret PASS]"
    assert store.load_state(2) is None


@pytest.mark.parametrize("is_reported", [True, False])
async def test_usage_is_summed_with_cached_tokens_apart_or_estimated(loop, is_reported):
    usage = {"prompt_tokens": 90, "reply_tokens": 10, "cached_tokens": 60} if is_reported else {}
    responses = iter(["```bash\ntrue\n```", "BLOCKED: no"])

    async def generate_response(*_, **__):
        return ModelResponse(text=next(responses), **usage)

    loop.select_protocol("text")
    loop.model.generate_response = generate_response
    result = await loop.run_task()
    if is_reported:
        assert (result.tokens, result.cached_tokens) == (200, 120)
    else:
        assert result.tokens > 1000 and result.cached_tokens == 0
