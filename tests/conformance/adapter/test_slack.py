"""slack-sdk against a stand-in."""

import pytest
from msgspec.structs import replace

from codriver.bridge.adapters.factory import create_connectors
from codriver.bridge.adapters.slack.content import extract_text
from codriver.bridge.room.events import Said
from codriver.errors import UsageError
from tests.conformance.adapter.conformance import flush_messages
from tests.conformance.adapter.threaded import ThreadedConformance
from tests.support.room import get_events
from tests.support.threaded_stages import SlackStage


class TestSlack(ThreadedConformance):
    Stage = SlackStage

    async def test_a_redelivery_and_an_edit_are_not_input(self, stage):
        message = await stage.owner.send_message("only once")
        await stage.server.deliver_message(stage.owner.id, message)
        await stage.owner.send_message("!grant ai", subtype="message_changed")
        await flush_messages(stage)
        assert [said.text for said in get_events(stage.room, Said)].count("only once") == 1
        assert stage.room.state.ai == "off"

    def test_two_tables_cannot_share_an_app(self, stage):
        table = stage.build_table()
        tables = {"slack": (table, table | {"room": "other", "channel": "C000OTHER"})}
        with pytest.raises(UsageError, match="use two apps"):
            create_connectors(replace(stage.settings, adapter_tables=tables))


@pytest.mark.parametrize(
    ("received", "expected"),
    [
        ("curl <http://lab.test/?a=1&amp;b=2>", "curl http://lab.test/?a=1&b=2"),
        ("ssh <mailto:root@lab.test|root@lab.test>", "ssh root@lab.test"),
        ("read <http://lab.test/a|the page>", "read the page (http://lab.test/a)"),
        ("<!here> see <#C0000TEAM|team>", "@here see #team"),
    ],
)
def test_markup_becomes_the_typed_text(received, expected):
    assert extract_text(received) == expected
