"""The options that every chat adapter has, and the flags that follow from its `Options`."""

import importlib
import os
import ssl
from pathlib import Path
from types import ModuleType
from typing import Annotated, NamedTuple, cast, get_args
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import fields

from codriver.bridge.adapters.registry import NETWORK_ADAPTERS
from codriver.errors import UsageError
from codriver.extras import require_extra


class Flag(NamedTuple):
    """Annotates a field of `Options` that is also a flag and a CODRIVER_{NETWORK}_* variable."""

    metavar: str
    help: str


class CommonOptions(Struct, frozen=True, kw_only=True):
    room: str
    certificate: Annotated[Path | None, Flag("FILE", "the only PEM certificate to trust")] = None


class AdapterOptions(CommonOptions, frozen=True, kw_only=True):
    password_env: str | None = None
    password_file: Annotated[
        Path | None, Flag("FILE", "the password (default: $CODRIVER_{NETWORK}_PASSWORD)")
    ] = None

    def read_password(self, network: str, *, required: bool = True) -> str:
        return read_credential(
            network, "password", self.password_env, self.password_file, required=required
        )


def read_credential(
    network: str, key: str, variable: str | None, file: Path | None, *, required: bool = True
) -> str:
    """Read `file`, or else `variable`, which defaults to CODRIVER_{NETWORK}_{KEY}."""
    noun = key.replace("_", " ")
    if file:
        try:
            credential = file.read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise UsageError(f"{network}: cannot read {key}_file: {error}") from None
        if not credential or "\n" in credential:
            raise UsageError(f"{network}: {file} must hold the {noun} alone")
        return credential
    name = variable or f"CODRIVER_{network}_{key}".upper()
    credential = os.environ.get(name, "")
    if not credential and (required or variable):
        flag = f"--{key.replace('_', '-')}-file"
        raise UsageError(f"{network}: no {noun}; set {name}, or give {flag}")
    return credential


def import_adapter_module(name: str, module: str) -> ModuleType:
    with require_extra(name):
        return importlib.import_module(module, __package__)


def import_options_class(name: str) -> type[CommonOptions]:
    entry = NETWORK_ADAPTERS[name]
    module = import_adapter_module(name, entry.options_module or entry.module)
    return cast(type[CommonOptions], module.Options)


def get_flags(name: str) -> list[tuple[str, object, Flag]]:
    """Return the key, default and `Flag` of each annotated option of the adapter `name`."""
    return [
        (field.name, field.default, flag)
        for field in sorted(fields(import_options_class(name)), key=lambda it: not it.required)
        for flag in get_args(field.type)
        if isinstance(flag, Flag)
    ]


def create_tls_context(certificate: Path | None) -> ssl.SSLContext:
    """Trust only `certificate` if it is given, and otherwise the system's authorities."""
    if certificate is None:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(certificate)
    except OSError as error:
        raise UsageError(f"cannot read a PEM certificate from {certificate}: {error}") from None
    return context


def split_address(address: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.netloc == address and not {" ", "@"} & set(address):
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise UsageError(f"the server is {address!r}; give HOST:PORT")
