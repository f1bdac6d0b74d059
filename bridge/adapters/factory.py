"""Imports the registered adapters, and creates a connector for each table in the settings."""

from collections.abc import Iterable

from codriver.bridge.adapters.connector import Connector
from codriver.bridge.adapters.options import import_adapter_module, import_options_class
from codriver.bridge.adapters.registry import NETWORK_ADAPTERS
from codriver.bridge.config import Settings, convert_table
from codriver.errors import UsageError


def create_connectors(settings: Settings) -> list[Connector]:
    connectors: list[Connector] = []
    for name, entry in NETWORK_ADAPTERS.items():
        for table in settings.adapter_tables.get(name, ()):
            module = import_adapter_module(name, entry.module)
            values = {"room": settings.room} | table
            connectors.append(
                module.Adapter(convert_table(values, import_options_class(name), name))
            )
    if room_name := _find_duplicate(connector.room_name for connector in connectors):
        raise UsageError(f"two tables serve the room `{room_name}`; give each its own `room`")
    if channel := _find_duplicate(connector.channel_label for connector in connectors):
        raise UsageError(f"two tables serve {channel}; give each its own `channel`")
    if _find_duplicate(it.exclusive_token for it in connectors if it.exclusive_token):
        raise UsageError("two tables share an app token, so each would miss messages; use two apps")
    return connectors


def _find_duplicate(names: Iterable[str]) -> str | None:
    lowercase_names = [name.lower() for name in names]
    return next((name for name in lowercase_names if lowercase_names.count(name) > 1), None)
