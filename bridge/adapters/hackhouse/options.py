"""The keys of a `[[hackhouse]]` table."""

from typing import Annotated

from codriver.bridge.adapters.options import AdapterOptions, Flag


class Options(AdapterOptions, frozen=True, kw_only=True):
    server: Annotated[str, Flag("HOST:PORT", "the server (default port: 8000)")]
    owner: Annotated[str, Flag("NAME", "the member who may grant rights")]
    nick: Annotated[str, Flag("NAME", "codriver's name")] = "ai"
    tls: Annotated[bool, Flag("", "connect without TLS")] = True
