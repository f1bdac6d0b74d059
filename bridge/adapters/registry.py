"""The chat network adapters. `codriver --help` imports this module, so it imports no adapter."""

from typing import NamedTuple


class AdapterEntry(NamedTuple):
    title: str
    # Defines `Adapter` and `Options`. Module names are relative to this package.
    module: str
    # Defines `Options` instead, so that the subcommand's help needs no optional dependency.
    options_module: str | None = None


# The key names the subcommand, the table in codriver.toml, the variables and the extra.
NETWORK_ADAPTERS = {
    "discord": AdapterEntry("Discord", ".discord.adapter", ".discord.options"),
    "slack": AdapterEntry("Slack", ".slack.adapter", ".slack.options"),
    "matrix": AdapterEntry("Matrix", ".matrix.adapter", ".matrix.options"),
    "irc": AdapterEntry("IRC", ".irc.adapter", ".irc.options"),
    "hackhouse": AdapterEntry("hack-house", ".hackhouse.adapter", ".hackhouse.options"),
}
