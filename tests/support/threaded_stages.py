"""The conformance suite's stages for Discord and Slack: each real SDK, on a stand-in."""

import pytest

from codriver.bridge.adapters.threaded import connector
from tests.support import discord, slack
from tests.support.chat_stand_in import StandInUser, restrict_connections
from tests.support.stages import ChatStage


class ThreadedStage(ChatStage):
    """The bot's own rate limits are lifted."""

    def create_server(self):
        server = self.StandIn()
        patch = self.stack.enter_context(pytest.MonkeyPatch.context())
        self.refused_urls = self.redirect_sdk(patch, server.port)
        for name in ("POSTS_PER_SECOND", "EDITS_PER_SECOND"):
            patch.setattr(connector, name, 1000)
        patch.setattr(connector, "EDIT_BATCH_SECONDS", 0.01)
        patch.setattr(connector, "MAX_RETRY_SECONDS", 0.05)
        for variable, token in self.tokens.items():
            patch.setenv(variable, token)
        return server

    @property
    def bob_name(self):
        return f"<@{self.bob.id}>"

    def build_table(self):
        return {"channel": self.server.channel_id, "owner": self.owner.id}

    def build_credential_table(self):
        return {}

    async def connect_user(self, name):
        user_id = self.user_id_format.format(len(self.server.user_names))
        return StandInUser(self.server, user_id, name)

    async def connect_impostor(self):
        return await self.connect_user("alice")

    async def reconnect_users(self):
        """The users read the stand-in's store, and have no connection."""


class DiscordStage(ThreadedStage):
    network, StandIn = "discord", discord.DiscordStandIn
    user_id_format = "3{:017}"
    tokens = {"CODRIVER_DISCORD_TOKEN": discord.TOKEN}
    redirect_sdk = staticmethod(discord.redirect_sdk)


class SlackStage(ThreadedStage):
    network, StandIn = "slack", slack.SlackStandIn
    user_id_format = "U{:08}"
    tokens = {"CODRIVER_SLACK_TOKEN": slack.TOKEN, "CODRIVER_SLACK_APP_TOKEN": slack.APP_TOKEN}
    redirect_sdk = staticmethod(restrict_connections)

    def build_table(self):
        return super().build_table() | {"api_url": f"{self.server.url}/api/"}
