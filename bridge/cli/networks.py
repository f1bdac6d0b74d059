"""One subcommand for each registered chat adapter, such as `codriver irc`."""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING

from codriver.bridge.adapters.registry import NETWORK_ADAPTERS
from codriver.bridge.cli.options import Subparsers, add_command
from codriver.errors import UsageError

if TYPE_CHECKING:
    from codriver.bridge.config import Settings


def register(commands: Subparsers) -> None:
    for name, entry in NETWORK_ADAPTERS.items():
        parser = add_command(commands, name, _handle_network, f"open the room on {entry.title}")
        parser.add_deferred_arguments = partial(_add_adapter_flags, name)
        # Otherwise argparse reads --password as an abbreviation of --password-file.
        parser.allow_abbrev = False


def _add_adapter_flags(name: str, parser: argparse.ArgumentParser) -> None:
    from codriver.bridge.adapters.options import get_flags

    try:
        flags = get_flags(name)
    except UsageError as error:
        parser.error(str(error))
    parser.set_defaults(adapter_keys=[key for key, _, _ in flags])
    for key, default, (metavar, text) in flags:
        flag, text = key.replace("_", "-"), text.format(NETWORK=name.upper())
        if isinstance(default, bool):
            flag = f"no-{flag}" if default else flag
            parser.add_argument(
                f"--{flag}", dest=key, action="store_const", const=not default, help=text
            )
        else:
            text += f" (default: {default})" if isinstance(default, str | int | float) else ""
            parser.add_argument(f"--{flag}", metavar=metavar, help=text)


async def _handle_network(settings: Settings, args: argparse.Namespace) -> int:
    from msgspec.structs import replace

    from codriver.bridge.adapters.serve import serve_rooms
    from codriver.bridge.config import read_environment

    name, keys = args.command, args.adapter_keys
    flags = {key: value for key in keys if (value := getattr(args, key)) is not None}
    overrides = read_environment(keys, f"CODRIVER_{name}") | flags
    tables = settings.adapter_tables.get(name) or ({},)
    if overrides and len(tables) > 1:
        raise UsageError(f"there are several [[{name}]] tables; set `{min(overrides)}` in them")
    tables = tuple(table | overrides for table in tables)
    await serve_rooms(replace(settings, adapter_tables={name: tables}))
    return 0
