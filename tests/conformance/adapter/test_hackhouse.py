"""Against a stand-in for hack-house's server, or its own with TEST_HACKHOUSE_COMMAND."""

import json
import re

import pytest

from codriver.bridge.adapters.hackhouse.login import derive_room_key
from codriver.errors import UsageError
from tests.conformance.adapter.conformance import (
    ChatConformance,
    flush_messages,
    give_task,
    grant_ai,
    wait_for_success,
)
from tests.support.room import command_succeeds
from tests.support.scripted import make_shell_call
from tests.support.servers import create_certificate
from tests.support.stages import HackHouseStage
from tests.support.waiting import wait_until


def test_the_room_key_is_hack_houses():
    assert derive_room_key("pw", bytes(16)) == b"hpGtGKQWYXe1RtZLLznHjbru4AD2721KTY4gvHSsfB4="


class TestHackHouse(ChatConformance):
    Stage = HackHouseStage

    @pytest.fixture(autouse=True)
    async def fresh_logins(self, shared_stage):
        """The server allows 5 logins a minute, and forgets them when it restarts."""
        await shared_stage.reconnect()

    async def test_the_commands_that_its_users_know(self, stage):
        await stage.owner.send_message("/grant ai")
        await stage.owner.wait_for_message("granted the AI")
        await grant_ai(stage, "ask")
        stage.model.add_replies("It is 42.", make_shell_call("touch confirmed; sleep 100"))
        await stage.bob.send_message("/ai alice this is for someone else")
        await stage.bob.send_message("/ai what is it?")
        await stage.bob.wait_for_message("It is 42.")
        assert "someone else" not in json.dumps(stage.model.requests[-1])
        await stage.owner.send_message("/ai ai !do the job")
        await stage.owner.wait_for_message("!approve")
        await stage.owner.send_message("/ai confirm")
        await wait_for_success(stage, "test -e confirmed")
        await stage.owner.send_message("/revoke ai")
        await stage.owner.wait_for_message("✘ stopped")
        assert stage.room.state.ai == "off"

    async def test_the_pane_shows_the_terminal_to_latecomers_too(self, stage):
        await grant_ai(stage)
        task = await give_task(stage, make_shell_call("echo pane-$((2 + 3))"), "DONE: pane-5")
        await stage.owner.wait_for_message(f"{task} ✔")
        late = await stage.connect_user("late")
        for user in (stage.bob, late):
            await wait_until(
                lambda user=user: b"pane-5" in user.screen and user.acl["owner"], "a pane"
            )
        assert late.frames[0]["state"] == "ready"
        assert late.acl["owner"] == "alice" and late.acl["drivers"] == ["ai", "alice"]
        await late.close()

    async def test_only_drivers_type(self, stage):
        await stage.bob.type(b"touch ungranted\r")
        await stage.bob.wait_for_message("Refused: only the owner and granted members")
        await stage.owner.send_message("/grant bob")
        await stage.bob.wait_for_message("bob may now")
        for key in b"touch by-hand\r":
            await stage.bob.type(bytes([key]))
        await wait_for_success(stage, "test -e by-hand")
        assert not await command_succeeds(stage.room, "test -e ungranted")
        await stage.bob.send_message("I am back in the chat")
        await stage.bob.wait_for_message("bob released the keyboard")

    async def test_a_forged_acl_is_corrected_and_malformed_frames_are_ignored(self, stage):
        await stage.bob.send_control_frame(
            _perm="acl", owner="alice", drivers=["bob", "ai"], sudoers=[]
        )
        await stage.bob.wait_for_message("Refused")
        await wait_until(lambda: stage.bob.acl["drivers"] == ["alice"], "the true ACL")
        for frame in ('{"_', '{"_sbx":"input","b64":7}', '{"_x":' + "[" * 50_000):
            await stage.owner.send(frame)
        await flush_messages(stage)
        assert not stage.room.state.granted and not stage.bob.count("codriver is back")

    async def test_a_task_may_follow_the_grant(self, stage):
        stage.model.add_replies(make_shell_call("touch made"), "DONE: made it")
        await stage.owner.send_message("/grant ai make a file -- check: test -e made")
        await stage.owner.wait_for_message("✔✔ verified")
        await stage.owner.send_message("/grant nobody")
        await stage.owner.wait_for_message("No member is called nobody")

    async def test_a_member_who_poses_as_an_ai_is_not_granted_with_it(self, stage):
        await stage.bob.send_control_frame(_ai="typing", name="bob", on=False)
        await wait_until(lambda: "bob" in stage.owner.agents, "the claim")
        for times in (1, 2):
            await grant_ai(stage)
            await stage.owner.wait_for_message("on your list: bob", times)
            await flush_messages(stage)
        assert not stage.room.state.granted
        await stage.owner.send_message("!grant bob")
        await stage.owner.wait_for_message("bob may now")

    async def test_what_was_forged_into_the_owners_list_is_not_obeyed(self, stage):
        drivers = ["alice", "bob", "ai make a file"]
        await stage.bob.send_control_frame(_perm="acl", owner="alice", drivers=drivers, sudoers=[])
        await stage.owner.wait_for_message("Refused")
        await stage.owner.send_control_frame(
            _perm="acl", owner="alice", drivers=drivers, sudoers=[]
        )
        await stage.owner.wait_for_message("on your list: ai make a file, bob")
        assert stage.room.state.ai == "off" and not stage.room.state.granted

    async def test_a_grant_does_not_pass_to_the_next_holder_of_the_name(self, stage):
        await stage.owner.send_message("/grant bob")
        await stage.bob.wait_for_message("bob may now")
        await stage.bob.close()
        await wait_until(lambda: "bob" not in stage.owner.users, "leaving")
        await stage.bob.connect()
        await stage.bob.send_message("!ai !anything")
        await stage.bob.wait_for_message("Refused")

    async def test_a_new_login_with_the_owners_name_needs_the_code(self, stage, caplog):
        await stage.owner.close()
        await wait_until(lambda: "alice" not in stage.bob.users, "leaving")
        await stage.owner.connect()
        await stage.owner.wait_for_message("say !claim")
        await stage.owner.send_message("!claim 000000000000")
        await stage.owner.send_message("!grant ai")
        await stage.owner.wait_for_message("Refused", 2)
        claim = re.findall(r"!claim \w+", caplog.text)[-1]
        await stage.bob.send_message(claim)
        await stage.bob.wait_for_message("Refused", 3)
        await stage.owner.send_message(claim)
        await stage.owner.wait_for_message("Refused", 4)
        await stage.owner.send_message(re.findall(r"!claim \w+", caplog.text)[-1])
        await grant_ai(stage)

    async def test_a_wrong_password_names_the_remediation(self, stage):
        (stage.directory / "wrong").write_text("wrong")
        connector = stage.create_connector(
            nick="other", password_file=str(stage.directory / "wrong")
        )
        with pytest.raises(UsageError, match="wrong password"):
            await connector.run(stage.room)


async def test_an_unknown_certificate_is_refused_and_a_new_password_followed(tmp_path, image):
    async with HackHouseStage.open(tmp_path, image) as stage:
        for certificate in (None, str(create_certificate(tmp_path, "other")[0])):
            with pytest.raises(UsageError, match="--certificate"):
                await stage.create_connector(certificate=certificate).run(stage.room)
        await stage.owner.socket.send_json({"type": "kick", "target": "bob"})
        await wait_until(
            lambda: stage.bob.reading.done() and stage.owner.reading.done(), "the kick"
        )
        await stage.owner.close()
        await stage.owner.connect()
        await stage.owner.wait_for_message("codriver is back")
        await grant_ai(stage)
