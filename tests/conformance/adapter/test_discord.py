"""discord.py against a stand-in."""

import pytest

from codriver.errors import UsageError
from tests.conformance.adapter.threaded import ThreadedConformance
from tests.support.threaded_stages import DiscordStage


class TestDiscord(ThreadedConformance):
    Stage = DiscordStage

    async def test_a_missing_intent_is_named(self, stage, monkeypatch):
        monkeypatch.setattr(stage.server, "has_content_intent", False)
        with pytest.raises(UsageError, match="enable Message Content Intent"):
            await stage.create_connector().run(stage.room)
