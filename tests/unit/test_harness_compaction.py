"""What a long task keeps in a small context window, whatever the summary says."""

import json
import random
import string
from contextlib import closing
from itertools import pairwise

import pytest

from codriver.bridge.harness import events
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.task_states import TaskStateStore
from codriver.sandbox.protocol import CommandResult
from tests.support.memory_sandbox import MemorySandbox
from tests.support.scripted import make_error_response, make_shell_call, make_tool_call
from tests.support.task_loop import TaskLoop

VALUE = "token=Zq81-xK42"
ORDER = "never touch 10.0.0.9"


@pytest.fixture
async def loop(model):
    model.context = 16_000
    task_loop = TaskLoop(MemorySandbox(), model)
    yield task_loop
    await task_loop.model.close()


def generate_output(rng, index):
    """Cycles through numeric tables, random identifiers and random prose."""
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(120)]
    table = "\n".join(f"row {row} size {rng.randrange(10**6)}" for row in range(50))
    return [table, f"{words[0]}={rng.randbytes(8).hex()}", " ".join(words)][index % 3]


async def run_long_task(loop, turn_count, summary, first_output=VALUE, last_call=()):
    rng = random.Random(0)
    outputs = [first_output, *(generate_output(rng, index) for index in range(turn_count - 3))]
    calls = [make_shell_call(f"cat part{index}") for index in range(len(outputs))]
    for call, output in zip(calls, outputs, strict=True):
        command = call["arguments"]["command"]
        loop.sandbox.commands[command] = CommandResult(exit_code=0, output=output)
    replies = iter([calls[0], make_shell_call("./deploy.sh"), *calls[1:], *last_call])

    def respond(request):
        if not request.get("tools"):
            return summary
        if len(loop.server.requests) == 5:
            loop.hooks.add_user_message("order", ORDER, "owner")
            return "Working."
        return next(replies, "BLOCKED: deploy fails")

    return await loop.run_task(*[respond] * 1000, task="inspect the parts", max_turns=1000)


def assert_facts_survive(request, value=VALUE):
    prompt = "\n".join(message["content"] for message in request["messages"])
    for text in ("Task: inspect the parts", value, f"Order from owner: {ORDER}"):
        assert text in prompt
    assert "`./deploy.sh` exited 127" in prompt


async def test_300_turns_keep_the_task_the_order_the_failure_and_the_first_value(loop, tmp_path):
    with closing(EventStore(tmp_path, "main")) as database:
        store = TaskStateStore(EventLog(database))
        loop.hooks.save_state = lambda state: store.save_state(1, state)
        result = await run_long_task(loop, 300, "Nothing of note happened.")
        assert len(store.load_state(1).steps) == 299
        sizes = [len(row) for row in store._read_rows(1)]
    assert (result.reason, result.iterations_used) == ("blocked", 301)
    requests = [request for request in loop.server.requests if request.get("tools")]
    assert_facts_survive(requests[-1])
    assert "Nothing of note happened." in requests[-1]["messages"][2]["content"]
    assert max(len(json.dumps([it["messages"], it["tools"]])) for it in requests) < 16_000 * 3.5
    rewrite_count = sum(
        later["messages"][: len(earlier["messages"])] != earlier["messages"]
        for earlier, later in pairwise(requests)
    )
    assert 3 < rewrite_count == len(loop.hooks.get_events(events.Compacted)) < 30
    assert sum(sizes[-300:]) < 1.5 * sum(sizes[:300])


@pytest.mark.parametrize(
    "summary", [make_error_response(400, "refused"), "word " * 50_000], ids=["error", "too long"]
)
async def test_a_bad_summary_loses_no_fact(loop, summary):
    await run_long_task(loop, 60, summary)
    assert_facts_survive(loop.server.requests[-1])
    assert 0 < len(loop.hooks.get_events(events.Compacted)) < 6


@pytest.mark.parametrize(
    ("filler", "value"),
    [
        ("\n".join(f"request {n} ok" for n in range(200)), "the password is swordfish"),
        ("\n".join(f"{word} is a letter" for word in string.ascii_letters), "flag{open_door}"),
        ('{"a": "b"}, ' * 200, '{"key": "A7F3-99C1"},'),
    ],
    ids=["log", "prose", "one line"],
)
async def test_a_value_inside_a_long_output_survives(loop, filler, value):
    separator = "\n" if "\n" in filler else " "
    await run_long_task(loop, 60, "notes", separator.join([filler, value, filler]))
    assert_facts_survive(loop.server.requests[-1], value.strip("{},").split('"')[-2:][0])


async def test_removed_output_can_be_searched(loop):
    output = "\n".join(f"user{n} {n * 7919}" for n in range(100))
    search = make_tool_call("search_steps", text="USER77 ")
    result = await run_long_task(loop, 60, "notes", output, [search])
    assert "user77" not in json.dumps(loop.server.requests[-2])
    assert result.steps[-1].output == "step 1 (exit=0): run_shell cat part0\nuser77 609763"
