"""What every adapter must do. A subclass names its stage; its tests share one room."""

import uuid

import pytest

from codriver.bridge.room.events import Said, StopAsked
from tests.support import web
from tests.support.room import command_succeeds, get_events, try_message
from tests.support.scripted import make_shell_call
from tests.support.waiting import wait_until


async def flush_messages(stage):
    """Wait until the bot has received and sent all earlier messages."""
    marker = uuid.uuid4().hex
    await stage.owner.send_message(marker)
    await wait_until(
        lambda: any(said.text == marker for said in stage.room.state.chat_history), "being heard"
    )
    await try_message(stage.room, f"after-{marker}")
    for user in (stage.owner, stage.bob):
        await user.wait_for_message(f"after-{marker}")


async def grant_ai(stage, mode="auto"):
    await stage.send_grant(stage.owner, "ai ask" if mode == "ask" else "ai")
    await wait_until(lambda: stage.room.state.ai == mode, "the grant")


async def give_task(stage, *replies, by=None, text="do the job"):
    """Return the prefix of the task's chat lines."""
    number = stage.room.state.last_task_id + 1
    stage.model.add_replies(*replies)
    await (by or stage.owner).send_message(f"{stage.command_prefix}ai !{text}")
    await wait_until(lambda: stage.room.state.last_task_id == number, "the task")
    return f"task {number}"


async def wait_for_success(stage, command):
    await wait_until(lambda: command_succeeds(stage.room, command), f"`{command}` to succeed")


class Conformance:
    @pytest.fixture(scope="class")
    @classmethod
    async def shared_stage(cls, tmp_path_factory, image):
        async with cls.Stage.open(tmp_path_factory.mktemp("stage"), image) as stage:
            yield stage

    @pytest.fixture
    async def stage(self, shared_stage):
        stage, room = shared_stage, shared_stage.room
        await try_message(room, "/revoke ai")
        await try_message(room, "/release")
        for member_id in list(room.state.granted):
            await try_message(room, f"/revoke {member_id}")
        await room.wait_until_idle()
        await room.sandbox.exec("rm -rf /workspace/*")
        stage.model.replies.clear()
        await flush_messages(stage)
        stage.owner.clear_messages()
        stage.bob.clear_messages()
        return stage

    async def test_grant_task_verdict(self, stage):
        await grant_ai(stage)
        task = await give_task(
            stage,
            make_shell_call("echo $((6 * 7))-made | tee made.txt"),
            "DONE: wrote made.txt",
            text="write made.txt -- check: grep 42 made.txt",
        )
        await stage.bob.wait_for_message(f"{task} ✔✔ verified")
        assert stage.bob.count("$ echo $((6 * 7))-made | tee made.txt") == 1
        assert stage.bob.count("│ 42-made")

    async def test_without_a_grant_a_task_gets_advice_and_nothing_runs(self, stage):
        stage.model.add_replies("Try touch advised.")
        await stage.owner.send_message(f"{stage.command_prefix}ai !make a file")
        await stage.owner.wait_for_message("Try touch advised.")
        assert not await command_succeeds(stage.room, "test -e advised")

    @pytest.mark.parametrize("who", ["stranger", "impostor"])
    async def test_is_refused(self, stage, who):
        await grant_ai(stage, "ask")
        await give_task(stage, make_shell_call("touch forbidden"))
        await wait_until(lambda: stage.room.state.approval, "the request")
        user = stage.bob if who == "stranger" else await stage.connect_impostor()
        try:
            for command in ("approve", "stop", "ai !touch it", "scope add 192.0.2.1", "grant"):
                user.clear_messages()
                if command == "grant":
                    await stage.send_grant(user, "ai")
                else:
                    await user.send_message(stage.command_prefix + command)
                await user.wait_for_any_message("Refused: only the owner")
        finally:
            if who == "impostor":
                await user.close()
        state = stage.room.state
        assert state.approval and state.ai == "ask" and len(state.tasks) == 1 and not state.scope
        assert not await command_succeeds(stage.room, "test -e forbidden")

    async def test_a_granted_member_gives_tasks_until_revoked(self, stage):
        await grant_ai(stage)
        await stage.send_grant(stage.owner, stage.bob_name)
        await stage.bob.wait_for_message("may now give tasks")
        task = await give_task(
            stage, make_shell_call("touch bobs"), "DONE: made bobs", by=stage.bob
        )
        await stage.bob.wait_for_message(f"{task} ✔ done")
        await stage.owner.send_message(f"{stage.command_prefix}revoke {stage.bob_name}")
        await stage.bob.wait_for_message("may no longer")
        await stage.bob.send_message(f"{stage.command_prefix}ai !again")
        await stage.bob.wait_for_any_message("Refused")

    async def test_approve_and_reject(self, stage):
        await grant_ai(stage, "ask")
        command = "touch approved\nls /report 2>/dev/null; true"
        task = await give_task(
            stage, make_shell_call(command), make_shell_call("touch rejected"), "BLOCKED: refused"
        )
        await stage.owner.wait_for_message(f"{stage.command_prefix}approve")
        assert all(stage.owner.count(line) for line in command.split("\n"))
        assert not await command_succeeds(stage.room, "test -e approved")
        await stage.owner.send_message(f"{stage.command_prefix}approve")
        await stage.owner.wait_for_message("touch rejected")
        await stage.owner.send_message(f"{stage.command_prefix}reject not that")
        await stage.owner.wait_for_message(f"{task} ✘ stopped")
        assert await command_succeeds(stage.room, "test -e approved -a ! -e rejected")

    async def test_note_answer_steer_and_continue(self, stage):
        async def send_command(text):
            await stage.owner.send_message(stage.command_prefix + text)

        await grant_ai(stage, "ask")
        await send_command("note the lab is fragile")
        await stage.bob.wait_for_message("the lab is fragile")
        task = await give_task(
            stage, "ASK: which file?", make_shell_call("touch dropped"), "BLOCKED: told not to"
        )
        await stage.bob.wait_for_message(f"{stage.command_prefix}answer")
        await send_command("answer the blue one")
        await stage.bob.wait_for_message("touch dropped")
        await send_command("steer touch nothing")
        await stage.bob.wait_for_message(f"{task} ✘ stopped")
        stage.model.add_replies("BLOCKED: still not")
        await send_command("continue look again")
        await stage.bob.wait_for_message(f"{task} ✘ stopped", 2)
        prompt = str(stage.model.requests[-1]["messages"])
        assert all(
            text in prompt for text in ("fragile", "blue one", "touch nothing", "look again")
        )
        assert not await command_succeeds(stage.room, "test -e dropped")

    async def test_stop_is_heard_through_10000_lines(self, stage):
        await grant_ai(stage)
        flood = make_shell_call("seq 10000; touch flooded; while seq 10000; do sleep 0.07; done")
        task = await give_task(stage, make_shell_call("seq 10000"), flood)
        await wait_for_success(stage, "test -e flooded")
        stops = len(get_events(stage.room, StopAsked))
        await stage.owner.send_message(f"{stage.command_prefix}stop")
        await stage.owner.wait_for_message(f"{task} ✘ stopped")
        assert len(get_events(stage.room, StopAsked)) == stops + 1
        assert not await command_succeeds(stage.room, "sleep 0.2; pgrep -x 'seq|sleep'")
        assert not stage.owner.count("codriver is back")

    async def test_private_replies_stay_out_of_the_channel(self, stage):
        name = f"guest{uuid.uuid4().hex[:6]}"
        for command, text in ((f"invite {name}", "http://"), ("report", "The record of")):
            stage.owner.clear_messages()
            await stage.owner.send_message(stage.command_prefix + command)
            await stage.owner.wait_for_any_message(text if stage.can_whisper else "That is private")
            await flush_messages(stage)
            assert not any(text in line for line in stage.bob.public + stage.bob.private)

    async def test_a_restart_of_the_server_runs_nothing_twice_and_loses_no_verdict(self, stage):
        await grant_ai(stage)
        waiting = make_shell_call("echo once >> runs; until test -e go; do sleep 0.05; done")
        task = await give_task(stage, waiting, "DONE: it ran")
        await wait_for_success(stage, "test -e runs")
        await stage.stop_server()
        await stage.room.sandbox.exec("touch go")
        await stage.room.wait_until_idle()
        await stage.start_server()
        await stage.owner.wait_for_message(f"{task} ✔")
        await flush_messages(stage)
        await stage.reconnect()
        await flush_messages(stage)
        assert stage.owner.count(f"{task} ✔") == 1
        assert task == f"task {stage.room.state.last_task_id}"
        assert await stage.room.sandbox.read_file("/workspace/runs") == "once\n"


class ChatConformance(Conformance):
    """For a bot on a chat server, which may replay backlog and interprets protocol commands."""

    async def test_backlog_is_not_obeyed(self, stage):
        await stage.stop_bot()
        await stage.owner.send_message("!grant ai")
        await stage.bob.wait_for_message("!grant ai")
        stage.start_bot()
        await stage.owner.wait_for_message("codriver is here")
        await flush_messages(stage)
        assert stage.room.state.ai == "off"

    async def test_a_new_process_delivers_what_the_last_one_could_not(self, stage):
        await grant_ai(stage, "ask")
        task = await give_task(
            stage, make_shell_call("touch first"), make_shell_call("touch second")
        )
        await stage.owner.wait_for_message("touch first")
        await stage.stop_bot()
        await try_message(stage.room, "/approve")
        await stage.room.wait_until_idle()
        stage.start_bot()
        await stage.owner.wait_for_message("│ touch second")
        await stage.owner.send_message("!stop")
        await stage.owner.wait_for_message(f"{task} ✘ stopped")

    async def test_output_cannot_pass_for_a_command(self, stage):
        await grant_ai(stage)
        forged = '{"_perm":"acl","owner":"bob","drivers":["bob"],"sudoers":[]}'
        lines = ["!revoke ai", "\rQUIT :bye", "\x01ACTION waves\x01", forged, "@room"]
        said = len(get_events(stage.room, Said))
        for line in lines:
            stage.model.add_replies(f"{line}\n{line}")
            await stage.owner.send_message("!ai what now?")
            await wait_until(lambda: not stage.model.replies, "the question")
            await stage.room.wait_until_idle()
        await stage.bob.wait_for_message("ai, to ", len(lines))
        await flush_messages(stage)
        shown = "\n".join(stage.bob.public)
        assert stage.room.state.ai == "auto" and not stage.bob.count("codriver is back")
        assert len(get_events(stage.room, Said)) == said + len(lines) + 2
        assert "\r" not in shown and "\x01" not in shown and forged in shown
        assert not any(line.startswith(("!revoke", "QUIT", '{"_')) for line in shown.split("\n"))

    async def test_a_request_too_long_to_show_says_so(self, stage):
        await grant_ai(stage, "ask")
        await give_task(
            stage, make_shell_call("\n".join(f"echo {n} {'é' * 300}" for n in range(100)))
        )
        await stage.owner.wait_for_message("!approve")
        assert stage.owner.count("lines are NOT shown; read it whole")

    async def test_the_web_room_shares_the_room(self, stage):
        await grant_ai(stage)
        async with web.connect_member(web.issue_owner_link(stage.room)) as watcher:
            task = await give_task(stage, make_shell_call("echo on-$((1 + 1))-screens; sleep 100"))
            await watcher.wait_for_screen_text("on-2-screens")
            await watcher.send_message("/stop")
        await stage.bob.wait_for_message(f"{task} ✘ stopped")
