"""The keys of a `[[discord]]` table."""

from codriver.bridge.adapters.threaded.options import BotOptions


class Options(BotOptions, frozen=True, kw_only=True):
    pass
