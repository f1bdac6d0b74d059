"""The options of a network that identifies a bot by a token, and channels and users by id."""

import re
from pathlib import Path
from typing import Annotated

from codriver.bridge.adapters.options import CommonOptions, Flag, read_credential
from codriver.errors import UsageError


class BotOptions(CommonOptions, frozen=True, kw_only=True):
    channel: Annotated[str | int, Flag("ID", "the id of the channel to serve")]
    owner: Annotated[str | int, Flag("ID", "the user id of the member who may grant rights")]
    token_env: str | None = None
    token_file: Annotated[
        Path | None, Flag("FILE", "the bot's token (default: $CODRIVER_{NETWORK}_TOKEN)")
    ] = None

    def read_token(self, network: str) -> str:
        return read_credential(network, "token", self.token_env, self.token_file).strip()

    def validate_id(self, network: str, key: str, pattern: str, example: str) -> None:
        if not re.fullmatch(pattern, value := str(getattr(self, key))):
            raise UsageError(f"{network}: the {key} is {value!r}; give its id, such as {example}")
