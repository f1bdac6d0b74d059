"""The secrets that processes get as environment variables. They are kept in memory only."""

from __future__ import annotations

import os

from codriver.sandbox.redaction import Redactor
from codriver.sandbox.rpc.server import replace_surrogates

# hooks.bash reads the output of `encode_changes` from this descriptor.
SHELL_DESCRIPTOR = 249

values: dict[str, str] = {}
redactor = Redactor()


def set_values(new_values: dict[str, str]) -> None:
    global values, redactor
    values, redactor = new_values, Redactor(new_values)


def redact_text(text: str) -> str:
    return redactor.redact_text(replace_surrogates(text))


def encode_changes(exported: dict[str, str]) -> bytes:
    """NUL-terminated records that update `exported`: `NAME=value` exports, and `NAME` unsets."""
    records = [name for name in exported if name not in values]
    records += [f"{name}={value}" for name, value in values.items() if exported.get(name) != value]
    return os.fsencode("".join(f"{record}\0" for record in records))
