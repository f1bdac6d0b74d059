"""The record says what ran, and what a task changed, however the task ended."""

import pytest

from codriver.bridge.room import events as e
from codriver.bridge.views.text import format_entry
from tests.support.room import GUEST, expect_refusal, send_message, wait_for_event
from tests.support.scripted import make_shell_call, make_tool_call


@pytest.mark.parametrize(
    "rejected_call",
    [make_shell_call("rm -rf a"), make_tool_call("write_file", path="a/b", content="x")],
)
async def test_a_rejected_call_is_never_reported_as_run(room, model, rejected_call):
    model.add_replies([rejected_call, make_shell_call("touch later")], *["BLOCKED: rejected"] * 3)
    await send_message(room, "/grant ai ask clean up")
    await wait_for_event(room, e.ApprovalAsked)
    await send_message(room, "/reject keep it")
    await wait_for_event(room, e.TaskEnded)
    views = [
        (await send_message(room, f"/report {name}")).file.data.decode() for name in ("md", "html")
    ]
    assert "Commands: 0." in views[0]
    views.append("\n".join(filter(None, map(format_entry, room.read_history(None, 100)))))
    for view in views:
        assert "Rejected; did not run" in view and "Skipped; did not run" in view
        assert "` ran " not in view and "</b> ran" not in view and "no exit code" not in view


@pytest.mark.parametrize("line", ["/stop", "/revoke ai"])
async def test_a_task_stopped_while_it_waits_for_approval_lists_its_changes(room, model, line):
    model.add_replies(make_shell_call("echo x > made.txt"), make_shell_call("rm made.txt"))
    await send_message(room, "/grant ai ask make a file")
    await wait_for_event(room, e.ApprovalAsked)
    await send_message(room, "/approve")
    await wait_for_event(room, e.ApprovalAsked, 2)
    await send_message(room, line)
    result = (await wait_for_event(room, e.TaskEnded)).result
    assert (result.reason, result.changed) == ("person", ["/workspace/made.txt"])


async def test_a_misplaced_check_or_invalid_text_is_refused(room):
    await send_message(room, "/grant ai")
    assert "check:" in await expect_refusal(room, "/ai !do it\ncheck: false\nthanks")
    assert "UTF-8" in await expect_refusal(room, "/ai !rename caf\udce9.txt")
    assert not room.state.last_task_id


@pytest.mark.parametrize("line", ["/release", "/revoke guest"])
async def test_views_name_the_driver_and_who_revoked_control(room, line):
    await send_message(room, "hello", GUEST)
    await send_message(room, "/grant guest")
    await send_message(room, "/drive", GUEST)
    await send_message(room, line)
    assert "owner took the keyboard from guest." in map(format_entry, room.read_history(None, 100))
    report = (await send_message(room, "/report")).file.data.decode()
    assert "`owner` took the keyboard from `guest`" in report
