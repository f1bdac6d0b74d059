"""One `[[mcp]]` table: an MCP server whose tools the model may call."""

import re

from msgspec import Struct

from codriver.errors import UsageError


class McpServerSettings(Struct, frozen=True, kw_only=True):
    # The prefix of its tools' names.
    name: str
    # A bash command line or an argument list, which runs inside the sandbox.
    command: str | tuple[str, ...] = ()
    url: str = ""
    # The host's environment variable that holds the bearer token for `url`.
    token_variable: str = ""
    # The tools to offer. Empty selects all of them.
    tools: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]{0,23}", self.name):
            raise UsageError(
                f"[[mcp]]: name is {self.name!r}; give a letter, then up to 23 letters, digits or -"
            )
        if bool(self.command) == bool(self.url):
            raise UsageError(f"[[mcp]] {self.name}: give either `command` or `url`")
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise UsageError(f"[[mcp]] {self.name}: `url` must start with http:// or https://")
        if self.token_variable and not self.url:
            raise UsageError(f"[[mcp]] {self.name}: `token_variable` applies only to `url`")
