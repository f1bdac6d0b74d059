"""The keys of an `[[irc]]` table."""

from typing import Annotated

from msgspec import Meta

from codriver.bridge.adapters.options import AdapterOptions, Flag


class Options(AdapterOptions, frozen=True, kw_only=True):
    server: Annotated[
        str, Flag("HOST:PORT", "the server (default port: 6697, or 6667 without TLS)")
    ]
    channel: Annotated[str, Flag("CHANNEL", "such as '#team'")]
    owner: Annotated[str, Flag("ACCOUNT", "the services account that may grant rights")]
    nick: Annotated[str, Flag("NICK", "codriver's nick")] = "codriver"
    account: Annotated[str | None, Flag("ACCOUNT", "its services account (default: the nick)")] = (
        None
    )
    lines_per_second: Annotated[
        float, Meta(ge=0.1, le=1000), Flag("N", "its send rate after the first 5 lines")
    ] = 1
    tls: Annotated[bool, Flag("", "connect without TLS")] = True
