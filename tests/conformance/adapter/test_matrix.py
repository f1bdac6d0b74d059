"""Against Synapse, in an encrypted room."""

import pytest

from codriver.errors import UsageError
from tests.conformance.adapter.conformance import (
    ChatConformance,
    flush_messages,
    give_task,
    grant_ai,
)
from tests.support.room import try_message
from tests.support.scripted import make_shell_call
from tests.support.stages import MatrixStage
from tests.support.waiting import wait_until


def from_bot(stage):
    return [event for event in stage.owner.events if event.sender == stage.bot_id]


class TestMatrix(ChatConformance):
    Stage = MatrixStage

    async def test_a_task_is_one_encrypted_message_and_long_output_a_file(self, stage):
        await grant_ai(stage)
        await stage.owner.wait_for_message("granted the AI")
        stage.owner.clear_messages()
        task = await give_task(
            stage, make_shell_call("seq 300"), make_shell_call("echo @room"), "DONE: counted"
        )
        await wait_until(lambda: stage.owner.files, "the file")
        assert "".join(f"{n}\n" for n in range(1, 301)).encode() in stage.owner.files[0]
        _, card, file = stage.owner.public
        assert card.startswith(f"{task} from") and f"{task} ✔" in card and file.endswith(".txt")
        for event in from_bot(stage):
            content = event.source["content"]
            assert event.decrypted and content["m.mentions"] == {} and "@room" not in str(content)

    async def test_the_message_is_edited_while_the_task_runs(self, stage):
        # The tests before this one have used up its burst of edits.
        await stage.restart_bot()
        await grant_ai(stage)
        await give_task(stage, make_shell_call("sleep 100"))
        await stage.owner.wait_for_message("step 1/50 $ sleep 100")

    async def test_the_widest_text_fits_an_event(self, stage):
        stage.model.add_replies('😀<"\\' * 5000)
        await stage.owner.send_message("!ai say a lot")
        await stage.owner.wait_for_message("The file above has it whole")
        assert stage.owner.files[0].decode().count("😀") == 5000

    async def test_the_report_is_a_file_in_a_private_room(self, stage):
        await stage.owner.send_message("!report json")
        await wait_until(lambda: "codriver-main.json" in stage.owner.private, "the report")
        assert stage.owner.files[0].startswith((b"{", b"["))
        assert len(stage.owner.client.rooms) == 2

    async def test_edits_and_notices_are_not_heard(self, stage):
        first = await stage.owner.send_message("harmless")
        command = {"msgtype": "m.text", "body": "!grant ai"}
        relation = {"rel_type": "m.replace", "event_id": first}
        await stage.owner.send(command | {"m.new_content": command, "m.relates_to": relation})
        await stage.owner.send(command | {"msgtype": "m.notice"})
        await flush_messages(stage)
        assert stage.room.state.ai == "off"

    async def test_a_pill_names_its_user_and_a_display_name_nobody(self, stage):
        squatter = await stage.connect_user("squatter", "bob")
        await squatter.wait_for_member(stage.bot_id)
        await squatter.send_message("!status")
        await squatter.wait_for_message("AI: not granted")
        await stage.owner.send_message("!grant bob")
        await stage.owner.wait_for_message("No member is called bob")
        pill = '!grant <a href="https://matrix.to/#/%40bob%3Atest">bob</a>'
        markup = {"format": "org.matrix.custom.html", "formatted_body": pill}
        await stage.owner.send({"msgtype": "m.text", "body": "!grant bob"} | markup)
        await stage.owner.wait_for_message("may now give tasks")
        assert stage.room.state.granted == {"matrix:@bob:test"}

    async def test_a_wrong_password_names_the_remediation(self, stage):
        with pytest.raises(UsageError, match="check the user and the password"):
            await stage.create_connector(user="@nobody:test").run(stage.room)

    async def test_only_the_owner_brings_it_into_a_room_whose_past_it_ignores(self, stage):
        owner, bob = stage.owner, stage.bob
        await owner.client.room_kick(owner.room_id, stage.bot_id)
        lure = await bob.create_room()
        await bob.client.room_invite(lure, stage.bot_id)
        plain = await owner.create_room(encrypted=False)
        await owner.send_message("!grant ai")
        await bob.join_room(plain)
        await owner.client.room_invite(plain, stage.bot_id)
        await owner.wait_for_message("codriver is back")
        await flush_messages(stage)
        assert stage.room.state.ai == "off"
        assert stage.bot_id in bob.client.rooms[lure].invited_users

        await grant_ai(stage)
        await try_message(stage.room, "/revoke ai")
        await owner.wait_for_message("revoked the AI's grant")
        await owner.client.room_kick(plain, stage.bot_id)
        await wait_until(lambda: not stage.adapter.audience.is_set(), "leaving")
        await owner.client.room_invite(plain, stage.bot_id)
        await owner.wait_for_message("codriver is back", 2)
        await flush_messages(stage)
        assert stage.room.state.ai == "off"
