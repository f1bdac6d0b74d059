"""What Discord and Slack must do in addition: threads, buttons, files and rate limits."""

import pytest

from codriver.bridge.room.events import ApprovalDecided, Said
from codriver.errors import UsageError
from tests.conformance.adapter.conformance import (
    ChatConformance,
    flush_messages,
    give_task,
    grant_ai,
    wait_for_success,
)
from tests.support.room import command_succeeds, get_events
from tests.support.scripted import make_shell_call
from tests.support.waiting import wait_until


class ThreadedConformance(ChatConformance):
    @pytest.fixture(autouse=True)
    def check_requests(self, stage):
        server = stage.server
        yield
        server.denied_operations = set()
        assert not stage.refused_urls and not server.violations
        assert {user for it in server.messages for user in it.notified} <= {stage.owner.id}

    async def test_a_task_is_one_edited_message_and_long_output_a_file_in_its_thread(self, stage):
        await grant_ai(stage)
        noise = "echo '@everyone <!channel> <@&1> ````` 😀'; until test -e go; do sleep 0.05; done"
        task = await give_task(
            stage, make_shell_call("seq 300"), make_shell_call(noise), "DONE: counted"
        )
        message = await stage.bob.find_message("@everyone <!channel>")
        assert message.text.startswith(f"{task} from") and list(message.buttons) == ["Stop"]
        await stage.room.sandbox.exec("touch go")
        file = await stage.bob.find_message(f"{task.replace(' ', '-')}.txt")
        assert "".join(f"{n}\n" for n in range(1, 301)).encode() in file.file
        assert file.thread_id == message.id and stage.bob.messages[-2:] == [message, file]
        assert f"{task} ✔" in message.text and not message.buttons

    async def test_buttons_check_rights_and_apply_to_their_own_request(self, stage):
        owner, bob = stage.owner, stage.bob
        await grant_ai(stage, "ask")
        task = await give_task(stage, *(make_shell_call(f"touch file{n}") for n in range(3)))
        first = await owner.find_message("│ touch file0")
        task_message, buttons = await owner.find_message(f"{task} from"), first.buttons
        assert first.thread_id == task_message.id and first.notified == [owner.id]
        impostor = await stage.connect_impostor()
        for action_id in buttons.values():
            await impostor.press_button(first, action_id)
        await wait_until(lambda: sum("Refused" in it for it in impostor.private) == 3, "refusals")
        assert stage.room.state.approval and not bob.count("Refused")

        await owner.press_button(first, buttons["Approve"])
        second = await owner.find_message("│ touch file1")
        await owner.press_button(first, buttons["Approve"])
        await owner.wait_for_any_message("that has ended")
        await owner.press_button(second, second.buttons["Reject"])
        third = await owner.find_message("│ touch file2")
        await owner.press_button(task_message, task_message.buttons["Stop"])
        await owner.wait_for_message(f"{task} ✘ stopped")
        assert not any(it.buttons for it in (first, second, third, task_message))
        assert await command_succeeds(stage.room, "test -e file0 -a ! -e file1 -a ! -e file2")
        assert get_events(stage.room, ApprovalDecided)[-2].by.id.endswith(owner.id)

    async def test_a_command_in_a_thread_applies_to_that_task(self, stage):
        owner = stage.owner
        await grant_ai(stage, "ask")
        running = await give_task(stage, make_shell_call("touch approved; sleep 100"))
        request = await owner.find_message("!approve")
        queued = await give_task(stage)
        thread_id = (await owner.find_message(f"{queued} from")).id
        await owner.send_message("!approve", thread_id)
        assert (await owner.find_message("has no request")).thread_id == thread_id
        await owner.send_message(f"<@{stage.server.bot_id}> stop", thread_id)
        await owner.wait_for_message(f"{queued} ✘ stopped")
        await owner.send_message("!approve", request.thread_id)
        await wait_for_success(stage, "test -e approved")
        await stage.restart_bot()
        await owner.send_message("!stop", request.thread_id)
        await owner.wait_for_any_message("no known task")
        assert [f"task {number}" for number in stage.room.state.tasks] == [running]

    async def test_other_channels_bots_and_typed_names_carry_no_rights(self, stage):
        for overrides in (stage.server.other_channel, stage.server.other_bot):
            await stage.owner.send_message("!grant ai", **overrides)
        await stage.bob.send_message("scan lab.test && echo '<a> &lt;' > out")
        await stage.owner.send_message("!grant bob")
        await stage.owner.wait_for_any_message("No member is called bob")
        state = stage.room.state
        assert state.ai == "off" and not state.granted
        assert get_events(stage.room, Said)[-1].text == "scan lab.test && echo '<a> &lt;' > out"

    async def test_the_report_is_a_file_in_a_direct_message(self, stage):
        await stage.owner.send_message("!report json")
        report = await stage.owner.find_message("codriver-main.json")
        assert report.recipient_id == stage.owner.id and report.file.startswith((b"{", b"["))
        stage.server.denied_operations = {"direct"}
        await stage.owner.send_message("!invite carol")
        await stage.owner.wait_for_any_message("cannot send you a direct message")
        assert not stage.bob.count("http://")

    async def test_rejected_requests_lose_no_verdict(self, stage):
        await grant_ai(stage)
        stage.server.denied_operations = {"thread", "file"}
        waiting = make_shell_call("seq 300; until test -e go; do sleep 0.05; done")
        task = await give_task(stage, waiting, "DONE: counted")
        stage.server.messages.remove(await stage.bob.find_message("$ seq 300"))
        await stage.room.sandbox.exec("touch go")
        await stage.bob.wait_for_message("The server rejected task-")
        assert stage.bob.count(f"{task} ✔") == 1 and not stage.bob.count("codriver is back")

    async def test_a_429_is_retried_after_its_delay(self, stage):
        stage.server.pending_throttle_count = 1
        await flush_messages(stage)
        assert not stage.server.pending_throttle_count
        assert stage.bob.count("after-") == 1 and not stage.bob.count("codriver is back")

    async def test_a_refreshed_socket_is_no_outage(self, stage):
        await stage.server.refresh_socket()
        await flush_messages(stage)
        assert not stage.bob.count("codriver is back")

    async def test_wrong_settings_name_the_remediation(self, stage, monkeypatch):
        monkeypatch.setenv("WRONG", "xoxb-wrong")
        for changes, remediation in (
            ({"token_env": "WRONG"}, "token"),
            ({"token_env": "UNSET"}, "set UNSET, or give --token-file"),
            ({"channel": stage.server.channel_id[:-1] + "9"}, "invite"),
            ({"channel": "#team"}, "give its id"),
            ({"owner": stage.server.bot_id}, "give your own user id"),
        ):
            with pytest.raises(UsageError, match=remediation):
                await stage.create_connector(**changes).run(stage.room)
