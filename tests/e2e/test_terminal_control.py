"""The events for terminal control and input prompts."""

import pytest

from codriver.bridge.harness.events import InputWanted
from codriver.bridge.room import events as e
from codriver.bridge.room.permissions import OWNER, RefusedError
from tests.support.room import GUEST, get_events, send_message, wait_for_event
from tests.support.scripted import make_shell_call


async def test_the_log_names_the_driver_and_who_ended_the_drive(room):
    with room.track_presence(GUEST):
        await send_message(room, "hello", GUEST)
        await send_message(room, "/grant guest")
        for line, member in [("/release", GUEST), ("/release", OWNER), ("/revoke guest", OWNER)]:
            await send_message(room, "/drive", GUEST)
            await send_message(room, line, member)
    assert [event.by for event in get_events(room, e.DriveEnded)] == [GUEST, OWNER, OWNER]
    assert [event.driver for event in get_events(room, e.DriveEnded)] == [GUEST] * 3


async def test_keys_are_refused_once_the_prompt_has_ended(room, model):
    command = "read -sp A: a; read -st 1 -p B:; until test -e go; do sleep 0.1; done; echo ${#a}"
    model.add_replies(make_shell_call(command), "DONE: 7")
    with room.track_presence(OWNER):
        await send_message(room, "/grant ai log in")
        await wait_for_event(room, InputWanted)
        room.send_keys(OWNER, b"hunter2\r")
        assert (await wait_for_event(room, InputWanted, 2)).secret
        await wait_for_event(room, e.InputEnded)
        with pytest.raises(RefusedError):
            room.send_keys(OWNER, b"hunter2\r")
        await room.sandbox.write_file("go", "")
        assert (await wait_for_event(room, e.TaskEnded)).result.steps[0].output == "A:B:7"
