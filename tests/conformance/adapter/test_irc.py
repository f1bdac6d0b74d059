"""Against InspIRCd, with accounts from Atheme."""

import asyncio

import pytest

from codriver.bridge.room.events import Said
from codriver.errors import UsageError
from tests.conformance.adapter.conformance import (
    ChatConformance,
    flush_messages,
    give_task,
    grant_ai,
    wait_for_success,
)
from tests.support.irc import IrcUser
from tests.support.room import get_events
from tests.support.scripted import make_shell_call
from tests.support.stages import IrcStage, StrictIrcStage
from tests.support.waiting import wait_until


class TestIrc(ChatConformance):
    Stage = IrcStage

    async def test_history_that_the_server_replays_is_not_obeyed(self, stage):
        await stage.stop_bot()
        # Whoever joins first may set modes.
        owner = await stage.add_user(IrcUser(stage.server, "#kept", "keeper", "alice"))
        owner.send("MODE #kept +H 50:1h")
        await owner.send_message("!grant ai")
        late = await stage.add_user(IrcUser(stage.server, "#kept", "late"))
        await late.wait_for_message("!grant ai")
        stage.start_bot(channel="#kept")
        await owner.wait_for_message("codriver is here")
        await owner.send_message("!status")
        await owner.wait_for_any_message("AI: not granted")
        await stage.restart_bot()

    async def test_a_moderated_channel_gets_the_verdict_once_the_bot_has_voice(self, stage):
        await stage.stop_bot()
        owner = await stage.add_user(IrcUser(stage.server, "#moderated", "moderator", "alice"))
        stage.start_bot(channel="#moderated")
        await owner.wait_for_message("codriver is here")
        await owner.send_message("!grant ai")
        waiting = make_shell_call("until test -e go; do sleep 0.05; done")
        task = await give_task(stage, waiting, "DONE: it ran", by=owner)
        await owner.wait_for_message("until test -e go")
        owner.send("MODE #moderated +m")
        await wait_until(lambda: any("+m" in line.params for line in owner.lines), "the mode")
        await stage.room.sandbox.exec("touch go")
        await wait_until(lambda: not stage.adapter.audience.is_set(), "the rejection")
        owner.send("MODE #moderated +v codriver")
        await owner.wait_for_message(f"{task} ✔")
        assert not any(line.command == "QUIT" for line in owner.lines)
        await stage.restart_bot()

    async def test_a_refused_join_names_the_cause(self, stage):
        owner = await stage.add_user(IrcUser(stage.server, "#closed", "closer", "alice"))
        owner.send("MODE #closed +i")
        await wait_until(lambda: any("+i" in line.params for line in owner.lines), "the mode")
        with pytest.raises(UsageError, match="the server says: #closed"):
            await stage.create_connector(channel="#closed", nick="other", account="codriver").run(
                stage.room
            )

    async def test_a_nick_with_no_account_holds_no_rights(self, stage):
        guest = await stage.add_user(IrcUser(stage.server, stage.channel, "Carol"))
        await guest.send_message("!grant ai")
        await guest.wait_for_message("to Carol (not logged in): Refused")
        await stage.owner.send_message("!grant Carol")
        await stage.owner.wait_for_message("No member is called Carol")
        assert not stage.room.state.granted

    async def test_a_grant_goes_to_the_account_and_not_to_its_nick(self, stage):
        await grant_ai(stage)
        squatter = await stage.connect_user("mallory", nick="bob")
        await squatter.send_message("hello")
        await stage.owner.wait_for_message("hello")
        await stage.owner.send_message("!grant bob")
        await squatter.wait_for_message("bob may now give tasks")
        await squatter.send_message("!ai !anything")
        await squatter.wait_for_message("to mallory: Refused")

    async def test_logging_out_ends_the_owners_rights(self, stage):
        again = await stage.connect_user("alice", nick="again")
        again.send("PRIVMSG NickServ :LOGOUT")
        await again.wait_for_any_message("logged out")
        await again.send_message("!grant ai")
        await again.wait_for_message("Refused")

    async def test_notices_actions_and_private_lines_are_not_heard(self, stage):
        said = len(get_events(stage.room, Said))
        stage.owner.send(
            f"NOTICE {stage.channel} :!grant ai",
            f"PRIVMSG {stage.channel} :\x01ACTION waves\x01",
            "PRIVMSG codriver :!grant ai",
        )
        await flush_messages(stage)
        assert stage.room.state.ai == "off" and len(get_events(stage.room, Said)) == said + 2

    async def test_it_answers_to_its_nick(self, stage):
        await stage.owner.send_message("CoDriver: grant ai")
        await stage.owner.wait_for_message("granted the AI")

    async def test_long_lines_arrive_whole(self, stage):
        await grant_ai(stage, "ask")
        await give_task(stage, make_shell_call(f"echo {'é漢😀' * 200}"))
        await stage.owner.wait_for_message("!approve")
        assert "é漢😀" * 200 in "".join(line.removeprefix("…") for line in stage.owner.public)

    async def test_a_list_of_nicks_highlights_nobody(self, stage):
        nicks = [f"crowd{number}" for number in range(4)]
        await asyncio.gather(
            *(stage.add_user(IrcUser(stage.server, stage.channel, n)) for n in nicks)
        )
        stage.model.add_replies(" ".join(nicks))
        await stage.owner.send_message("!ai who is here?")
        await stage.owner.wait_for_message("ai, to alice")
        assert not stage.owner.count("crowd")

    @pytest.mark.parametrize(
        ("change", "remediation"),
        [({"account": "nobody"}, "the password"), ({"certificate": None}, "--certificate")],
    )
    async def test_a_refused_login_names_the_remediation(self, stage, change, remediation):
        with pytest.raises(UsageError, match=remediation):
            await stage.create_connector(**change).run(stage.room)


async def test_rate_limited_output_gets_the_bot_neither_kicked_nor_stuck(tmp_path, image):
    async with StrictIrcStage.open(tmp_path, image) as stage:
        await grant_ai(stage)
        steps = [make_shell_call(f"seq {start} 10000") for start in range(5)]
        task = await give_task(stage, *steps, make_shell_call("touch waiting; sleep 100"))
        await wait_for_success(stage, "test -e waiting")
        await stage.bob.wait_for_message("lines are NOT shown")
        await stage.owner.send_message("!stop")
        await wait_until(lambda: not stage.room.state.tasks, "the stop")
        assert stage.bob.count("$ seq") < len(steps), "the output was still being rate-limited"
        await stage.bob.wait_for_message(f"{task} ✘ stopped")
        await stage.bob.wait_for_message("Not every step was shown")
        assert not any(line.command == "QUIT" for line in stage.bob.lines)

        stage.bob.send(*["PRIVMSG #team :the server does punish this"] * 15)
        await stage.owner.wait_for_command("QUIT")
