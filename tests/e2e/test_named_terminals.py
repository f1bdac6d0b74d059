"""Named terminals in a room, with a scripted model."""

from codriver.bridge.harness.events import InputWanted
from codriver.bridge.room import events as e
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.room import Room
from codriver.bridge.room.terminal_recording import read_recording
from tests.support.room import GUEST, command_succeeds, expect_refusal, send_message, wait_for_event
from tests.support.scripted import make_tool_call
from tests.support.waiting import wait_until

UNTIL_GO = "until test -e /workspace/go; do sleep 0.05; done"


def start_in(terminal, command, **arguments):
    return make_tool_call("run_shell", command=command, terminal=terminal, **arguments)


async def test_the_model_uses_a_repl_with_approval_while_a_person_drives_elsewhere(room, model):
    model.add_replies(
        start_in("py", "python3 -q"),
        make_tool_call("send_input", terminal="py", text="6 * 7\n"),
        make_tool_call("send_input", terminal="py", text="\x04"),
        "DONE: 42",
    )
    await send_message(room, "/drive mine")
    await send_message(room, "/grant ai ask multiply")
    for count in (1, 2, 3):
        request = await wait_for_event(room, e.ApprovalAsked, count)
        if count == 2:
            assert request.preview == "type '6 * 7\\n' in terminal py, which runs: python3 -q"
            lines = (await send_message(room, "/terminals", GUEST)).text.splitlines()
            assert [line.partition(":")[0] for line in lines] == ["main", "mine", "py"]
        room.approve_call(OWNER)
    steps = (await wait_for_event(room, e.TaskEnded)).result.steps
    assert steps[1].output == "6 * 7\n42\n>>> "
    assert [step.exit_code for step in steps] == [0, None, 0]
    room.send_keys(OWNER, b"(exit 3)\r")
    assert (await wait_for_event(room, e.Ran)).terminal == "mine"


async def test_a_late_exit_code_reaches_the_verdict_and_the_room(room, model):
    model.add_replies(
        start_in("build", f"{UNTIL_GO}; touch ended; sh -c 'exit 2'", wait=0),
        start_in("later", "until test -e go2; do sleep 0.05; done; echo bye", wait=0),
        start_in("main", "touch go; until test -e ended; do sleep 0.05; done; sleep 0.5"),
        *["DONE: built"] * 4,
    )
    await send_message(room, "/grant ai build it")
    result = (await wait_for_event(room, e.TaskEnded)).result
    assert not result.succeeded
    assert [(it.exit_code, it.running) for it in result.steps[:2]] == [(2, False), (None, True)]
    await room.sandbox.write_file("go2", "")
    ended = await wait_for_event(room, e.CommandEnded, 2)
    assert (ended.terminal, ended.exit_code, ended.output) == ("later", 0, "bye\n")


async def test_a_password_prompt_outlives_its_task(room, model):
    command = f"{UNTIL_GO}; read -sp Password: p; echo ${{#p}}"
    model.add_replies(start_in("login", command, wait=0), "BLOCKED: it needs a password")
    with room.track_presence(OWNER):
        await send_message(room, "/grant ai log in")
        await wait_for_event(room, e.TaskEnded)
        await room.sandbox.write_file("go", "")
        assert await wait_for_event(room, InputWanted) == InputWanted(True, "login")
        room.send_keys(OWNER, b"hunter2\r")
        assert (await wait_for_event(room, e.CommandEnded)).output == "Password:7\n"


async def test_screens_survive_a_restart_and_closed_ones_are_redacted(settings, model):
    async with Room.open(settings, "main") as room:
        await send_message(room, "/drive notes")
        room.send_keys(OWNER, b"echo private-$((6 * 7))\r")
        await wait_for_event(room, e.Ran)
        await expect_refusal(room, "/drive ../up")
        await expect_refusal(room, "/close notes", GUEST)
        await expect_refusal(room, "/close missing")
    async with Room.open(settings, "main") as room:
        assert b"private-42" in await anext(room.follow_screen("notes"))
        await send_message(room, "/drive notes")
        room.send_keys(OWNER, b"setsid -f sleep 100\r")
        await wait_until(lambda: command_succeeds(room, "pgrep -x sleep"))
        await send_message(room, "/close notes")
        assert not await command_succeeds(room, "pgrep -x sleep")
        assert [it.name for it in room.get_status().terminals] == ["main"]
        await room.secrets.redact_text(OWNER, "private-42")
    recorded = b"".join(data for _, _, data in read_recording(settings.home, "main", "notes"))
    assert b"echo private-" in recorded
    assert b"private-42" not in recorded
