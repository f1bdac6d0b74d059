"""The keys of a `[[slack]]` table."""

from pathlib import Path
from typing import Annotated

from codriver.bridge.adapters.options import Flag
from codriver.bridge.adapters.threaded.options import BotOptions


class Options(BotOptions, frozen=True, kw_only=True):
    app_token_env: str | None = None
    app_token_file: Annotated[
        Path | None, Flag("FILE", "the app-level token (default: $CODRIVER_SLACK_APP_TOKEN)")
    ] = None
    api_url: Annotated[str, Flag("URL", "the Web API's base URL")] = "https://slack.com/api/"
