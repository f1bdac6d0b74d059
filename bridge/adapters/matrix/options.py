"""The keys of a `[[matrix]]` table."""

from typing import Annotated

from codriver.bridge.adapters.options import AdapterOptions, Flag


class Options(AdapterOptions, frozen=True, kw_only=True):
    homeserver: Annotated[str, Flag("URL", "such as https://matrix.example.org")]
    user: Annotated[str, Flag("ID", "codriver's own account, such as @codriver:example.org")]
    owner: Annotated[str, Flag("ID", "who may invite it and grant rights")]
    channel: Annotated[
        str | None, Flag("ROOM", "an id or an alias (default: the owner's first invitation)")
    ] = None
