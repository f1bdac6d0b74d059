"""Orders, answers, continuations, memory and parallel tasks, on real podman."""

import json

import pytest
from msgspec.structs import replace

from codriver.bridge.harness.events import CallStarted
from codriver.bridge.room import events as e
from codriver.bridge.room import limits
from codriver.bridge.room.commands import submit_masked_value
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.room import Room
from tests.support.crashing import ChatProcess
from tests.support.process import codriver
from tests.support.room import (
    GUEST,
    command_succeeds,
    expect_refusal,
    get_events,
    send_message,
    wait_for_event,
)
from tests.support.scripted import RawResponse, make_shell_call, make_tool_call
from tests.support.waiting import wait_until


def get_last_prompt(model):
    return json.dumps(model.requests[-1]["messages"])


async def run_command(room, line, member=OWNER):
    await send_message(room, line, member)
    await room.wait_until_idle()


@pytest.fixture
async def parallel_room(room_settings):
    async with Room.open(replace(room_settings, parallel_tasks=2), "main") as room:
        room.add_member(GUEST)
        await send_message(room, "/grant guest")
        yield room


async def test_orders_talk_and_rejections_reach_the_model(room, model):
    for line in ("/steer left", "/answer yes", "/continue", "/note x", "/note remove 1"):
        assert "only the owner" in await expect_refusal(room, line, GUEST)
    assert "No task is running" in await expect_refusal(room, "/steer left")
    assert "Usage" in await expect_refusal(room, "/steer")
    assert "no question" in await expect_refusal(room, "/answer yes")

    calls = ["until test -e go; do sleep 0.05; done", "touch dropped"]
    model.add_replies(list(map(make_shell_call, calls)), "DONE: waited")
    await send_message(room, "/grant ai wait")
    await wait_for_event(room, CallStarted)
    await send_message(room, "the port is 8443")
    await send_message(room, "a stranger's line", GUEST)
    await send_message(room, "/steer leave that host alone")
    assert "has not ended" in await expect_refusal(room, "/continue")
    await room.sandbox.exec("touch go")
    await room.wait_until_idle()
    prompt = get_last_prompt(model)
    assert "leave that host alone" in prompt and "8443" in prompt and "stranger" not in prompt

    model.add_replies(*map(make_shell_call, ["touch steered", "touch rejected"]), "BLOCKED: no")
    await run_command(room, "/grant ai ask touch things")
    assert "task 1: leave that host alone" in get_last_prompt(model)
    await send_message(room, "/ai !a later task")
    assert "request 1 needs the owner" in room.get_status().queue[0].waits_for
    await send_message(room, "/stop 3")
    await run_command(room, "/steer not that file")
    assert "request 2 is" in await expect_refusal(room, "/reject 1 too late")
    await run_command(room, "/reject 22 files live there")
    assert "22 files live there" in get_last_prompt(model)
    assert (await room.sandbox.exec("ls")).output == "go\n"


async def test_notes_and_earlier_tasks_reach_tasks_and_questions(room, model):
    for line in ("/note never scan 192.0.2.7", "/note remove old logs first", "/note remove 2"):
        await send_message(room, line)
    assert (await send_message(room, "/notes", GUEST)).text == "1. never scan 192.0.2.7 (owner)"
    assert "no note 2" in await expect_refusal(room, "/note remove 2")
    assert "at most" in await expect_refusal(room, "/note " + "x" * 7990)
    model.add_replies(make_shell_call("echo token-$((6 * 7))"), "DONE: printed it")
    await run_command(room, "/grant ai print the token")
    assert "never scan" in get_last_prompt(model) and "old logs" not in get_last_prompt(model)

    arguments = [{}, {"task": 1}, {"task": 1, "step": 1}, {"task": 9}, {"task": 1, "step": 2}]
    model.add_replies([make_tool_call("read_task", **it) for it in arguments], "DONE: found it")
    await run_command(room, "/grant ai ask find the token")
    outputs = [step.output for step in get_events(room, e.TaskEnded)[-1].result.steps]
    expected = ["print the token", "Step 1: $ echo", "token-42", "no task 9", "has 1 steps"]
    assert all(text in output for text, output in zip(expected, outputs, strict=True)), outputs

    model.add_replies("It printed one.")
    await run_command(room, "/ai what happened?", GUEST)
    assert all(text in get_last_prompt(model) for text in ("printed it", "token-42", "never scan"))

    def stream_forever():
        while not model.client_disconnected.wait(0.05):
            yield b"\n"

    request_count = len(model.requests)
    model.add_replies(RawResponse(stream_forever()))
    await send_message(room, "/ai think hard", GUEST)
    await wait_until(lambda: len(model.requests) > request_count)
    assert room.get_status().answering == [GUEST]
    await run_command(room, "/stop", GUEST)
    await wait_until(model.client_disconnected.is_set)
    assert not room.get_status().answering and len(get_events(room, e.Answered)) == 1

    # The stored contexts are redacted too, and can still be continued.
    prompt = (await send_message(room, "/redact")).prompt
    assert not (await submit_masked_value(room, OWNER, prompt.id, "token-42")).refused
    logs = list(room.settings.home.rglob("log.sqlite*"))
    assert logs and not any(b"token-42" in path.read_bytes() for path in logs)
    model.add_replies("DONE: nothing more")
    await run_command(room, "/continue 1 once more")
    assert "[redacted]" in get_last_prompt(model) and "once more" in get_last_prompt(model)
    assert "no task 7" in await expect_refusal(room, "/continue 7 more")


def test_an_order_and_a_question_survive_kill_9_and_nothing_reruns(settings, model):
    calls = ["echo once >> runs; echo value-$((6 * 7))", "echo again >> runs; sleep 100"]
    model.add_replies(*map(make_shell_call, calls))
    with ChatProcess(settings.home, model) as chat:
        chat.send_lines("/grant ai count the runs")
        chat.wait_for_line("sleep 100")
        chat.send_lines("/steer leave that host alone")
        chat.wait_for_line("steered task 1")

    model.add_replies("ASK: which file?")
    with ChatProcess(settings.home, model) as chat:
        chat.send_lines("/continue")
        chat.wait_for_line("/answer")
    assert all(text in get_last_prompt(model) for text in ("value-42", "leave that host alone"))

    model.add_replies(make_shell_call("echo count=$(grep -c once runs)"), "DONE: counted")
    output = codriver("chat", home=settings.home, model=model, input="/answer that one\n").stdout
    assert "which file?" in output and "count=1" in output and "task 1 ✔" in output
    assert "that one" in get_last_prompt(model)


async def test_parallel_tasks_have_their_own_terminals_requests_and_stops(parallel_room, model):
    room = parallel_room
    model.add_replies(make_shell_call("touch first; sleep 101"))
    await run_command(room, "/grant ai ask first job")
    await send_message(room, "/ai !the owner's second job")
    model.add_replies(make_shell_call("touch second; sleep 102"))
    await run_command(room, "/ai !guest job", GUEST)
    status = room.get_status()
    assert [task.terminal for task in status.running_tasks] == ["main", "main-2"]
    assert [task.number for task in status.queue] == [2]
    await send_message(room, "/stop 2")
    assert "1 or 2" in await expect_refusal(room, "/approve")
    await send_message(room, "/approve 2")
    await wait_until(lambda: command_succeeds(room, "test -e second -a ! -e first"))
    assert "name the request" in await expect_refusal(room, "/approve")
    await send_message(room, "/approve 1")
    await wait_until(lambda: command_succeeds(room, "pgrep -fx 'sleep 101'"))

    await send_message(room, "/stop", GUEST)
    await wait_until(lambda: list(room.state.tasks) == [1])
    assert await command_succeeds(room, "pgrep -fx 'sleep 101' && ! pgrep -fx 'sleep 102'")
    assert "/stop 1" in await expect_refusal(room, "/stop", GUEST)
    await run_command(room, "/stop")
    for line in ("/undo", "/undo 1", "/undo 3"):
        assert "force" in await expect_refusal(room, line)
    assert await command_succeeds(room, "test -e first -a -e second")


async def test_a_disconnected_driver_a_lost_link_and_an_unanswered_question(
    room_settings, model, monkeypatch
):
    monkeypatch.setattr(limits, "DRIVER_TIMEOUT_SECONDS", 0.01)
    async with Room.open(replace(room_settings, approval_timeout=0.1), "main") as room:
        room.base_url = "http://127.0.0.1:1/"
        old_token = (await send_message(room, "/invite kim")).link.rpartition("#")[2]
        await send_message(room, "/grant kim")
        new_token = (await send_message(room, "/invite kim")).link.rpartition("#")[2]
        kim = room.authenticate_token(new_token)
        assert room.is_granted(kim) and room.authenticate_token(old_token) is None

        model.add_replies("ASK: which host?")
        with room.track_presence(kim):
            await send_message(room, "/drive", kim)
            await run_command(room, "/grant ai scan it")
            assert get_events(room, e.TaskWaiting)[0].cause == "kim to release the keyboard"
        assert (await wait_for_event(room, e.TaskEnded)).result.reason == "needs_input"
