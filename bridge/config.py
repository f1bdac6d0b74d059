"""Settings: a flag overrides a CODRIVER_* variable, which overrides codriver.toml."""

import difflib
import functools
import os
import re
import sys
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, cast

import msgspec
import platformdirs
from msgspec import Struct, field
from msgspec.structs import replace

from codriver import defaults
from codriver.bridge import trust
from codriver.bridge.adapters.registry import NETWORK_ADAPTERS
from codriver.bridge.harness.mcp_settings import McpServerSettings
from codriver.bridge.models.server_address import resolve_server_host
from codriver.errors import UsageError
from codriver.sandbox.output import printable
from codriver.sandbox.protocol import SandboxSpec, parse_size

LOCAL_FILE = Path("codriver.toml")
# All that an untrusted ./codriver.toml may set. Any other key, a new one included, needs trust.
UNTRUSTED_KEYS = ("model", "context", "max_turns", "timeout", "max_timeout", "model_timeout")
PATH_KEYS = (
    "home",
    "instructions",
    "scope_file",
    "tls_cert",
    "tls_key",
    "password_file",
    "certificate",
)
TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text in quotes",
    "path": "a path in quotes",
    "array": "a list",
    "object": "a table",
}

Table = TypeVar("Table", bound=Struct)


class Settings(Struct, frozen=True, kw_only=True):
    # None selects the model that `codriver setup` installed.
    model: str | None = None
    model_url: str | None = None
    model_timeout: float = defaults.MODEL_TIMEOUT
    # None selects the API from `model_url`.
    model_api: str | None = None
    context: int | None = None
    profile: Literal["auto", "small", "capable"] = "auto"
    review: Literal["auto", "on", "off"] = "auto"
    # None selects the task's model and server.
    review_model: str | None = None
    review_model_url: str | None = None
    instructions: Path | None = None
    image: str = defaults.IMAGE
    podman_url: str | None = None
    memory: str = defaults.MEMORY
    cpus: float | None = None
    disk_reserve: str = defaults.DISK_RESERVE
    home: Path = field(default_factory=lambda: platformdirs.user_data_path("codriver"))
    # None selects the profile's default.
    max_turns: int | None = None
    max_tokens: int | None = None
    parallel_tasks: int = 1
    timeout: float = defaults.COMMAND_TIMEOUT
    max_timeout: float = defaults.MAX_COMMAND_TIMEOUT
    approval_timeout: float = defaults.APPROVAL_TIMEOUT
    allow: tuple[str, ...] = ()
    scope_file: Path | None = None
    network: str = defaults.NETWORK
    room: str = defaults.ROOM
    host: str = defaults.HOST
    port: int = defaults.PORT
    tls_cert: Path | None = None
    tls_key: Path | None = None
    public_url: str | None = None
    mcp: tuple[McpServerSettings, ...] = ()
    # By adapter name, one table for each room on that chat network. The adapter validates them.
    adapter_tables: dict[str, tuple[dict[str, Any], ...]] = {}
    # The keys that some source set. `load` computes it; it is not a setting.
    explicit_keys: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.max_turns is not None and not 1 <= self.max_turns <= defaults.MAX_TURNS_LIMIT:
            raise UsageError(f"max_turns is {self.max_turns}; give 1 to {defaults.MAX_TURNS_LIMIT}")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise UsageError(f"max_tokens is {self.max_tokens}; give 1 or more")
        if not 1 <= self.parallel_tasks <= defaults.PARALLEL_TASKS_LIMIT:
            limit = defaults.PARALLEL_TASKS_LIMIT
            raise UsageError(f"parallel_tasks is {self.parallel_tasks}; give 1 to {limit}")
        for name in ("timeout", "max_timeout", "approval_timeout", "model_timeout"):
            if not 0 < getattr(self, name) < float("inf"):
                raise UsageError(f"{name} is {getattr(self, name)}; give seconds above 0")
        if not 0 <= self.port <= 65535:
            raise UsageError(f"port is {self.port}; give 0 to 65535")
        if self.cpus is not None and not 0.01 <= self.cpus < float("inf"):
            raise UsageError(f"cpus is {self.cpus}; give a number of cores, 0.01 or more")
        if len({server.name for server in self.mcp}) < len(self.mcp):
            raise UsageError("two [[mcp]] tables have the same `name`; rename one")
        parse_size("memory", self.memory)
        parse_size("disk_reserve", self.disk_reserve)

    def build_sandbox_spec(self, name: str | None = None, *, guarded: bool = False) -> SandboxSpec:
        from codriver.sandbox.scope import check_spelling, read_scope_file

        allow = self.allow
        check_spelling(allow)
        if self.scope_file:
            allow += tuple(read_scope_file(self.scope_file))
        model_urls = dict.fromkeys((self.model_url, self.review_model_url or self.model_url))
        return SandboxSpec(
            image=self.image,
            home=self.home,
            name=name,
            allow=allow,
            guarded=guarded,
            network=self.network,
            protected_addresses=tuple(map(resolve_server_host, model_urls)),
            podman_url=self.podman_url or os.environ.get("CONTAINER_HOST"),
            timeout=self.timeout,
            memory=self.memory,
            cpus=self.cpus,
            disk_reserve=self.disk_reserve,
            explicit_settings=self.explicit_keys & {"image", "memory", "cpus", "network"},
        )


_DERIVED_FIELDS = ("adapter_tables", "explicit_keys")
KEYS = (*(it for it in Settings.__struct_fields__ if it not in _DERIVED_FIELDS), *NETWORK_ADAPTERS)


class ConfigFile(NamedTuple):
    path: Path
    content: bytes
    values: dict[str, Any]

    @property
    def scope_file(self) -> Path | None:
        path = self.values.get("scope_file")
        return path if isinstance(path, Path) else None


def load(config: str | Path | None = None, **flags: Any) -> Settings:
    """Flags that are None were not given."""
    user_path = platformdirs.user_config_path("codriver") / LOCAL_FILE
    user_file = _read_file(user_path) if user_path.exists() else None
    files = _select_files(config or os.environ.get("CODRIVER_CONFIG"), user_file)
    for file in files:
        _announce_file(file.path)
    sources = [
        *(file.values for file in files),
        read_environment(KEYS),
        {key: value for key, value in flags.items() if value is not None},
    ]
    settings = _convert_settings({key: it[key] for it in sources for key in it})
    if user_file:
        sources.append(user_file.values)
    exclusions = [target for it in sources for target in _get_overridden_exclusions(it, settings)]
    return replace(settings, allow=tuple(dict.fromkeys([*settings.allow, *exclusions])))


def trust_local_file() -> ConfigFile:
    if not LOCAL_FILE.exists():
        raise UsageError(f"there is no {LOCAL_FILE} in {Path.cwd()} to trust")
    file = _read_file(LOCAL_FILE)
    _convert_settings(file.values).build_sandbox_spec()
    trust.trust_file(file.path, file.content, file.scope_file)
    return file


def select_exclusions(targets: Iterable[str]) -> list[str]:
    from codriver.sandbox.scope.targets import parse_target

    return [target for target in targets if parse_target(target).excluded]


def _select_files(path: str | Path | None, user_file: ConfigFile | None) -> list[ConfigFile]:
    """The files that apply, lowest precedence first."""
    if path:
        return [_read_file(Path(path))]
    user_files = [user_file] if user_file else []
    if not LOCAL_FILE.exists() or (user_file and user_file.path.parent.samefile(".")):
        return user_files
    local_file = _read_file(LOCAL_FILE)
    if trust.is_trusted(local_file.path, local_file.content, local_file.scope_file):
        return [local_file]
    if keys := [key for key, value in local_file.values.items() if _needs_trust(key, value)]:
        raise UsageError(
            f"{printable(str(local_file.path))} sets {', '.join(keys)}, and its current content "
            "is not trusted. Read it and any scope file that it names, then run `codriver trust`; "
            "or name a file with --config"
        )
    # Without the user's file, an untrusted one could reset `model_url`, `home` or `image`.
    return [*user_files, local_file]


def _needs_trust(key: str, value: object) -> bool:
    # A local Ollama forwards requests for a model tagged `cloud` to a hosted service.
    return key not in UNTRUSTED_KEYS or (key == "model" and "cloud" in str(value).lower())


@functools.cache
def _announce_file(path: Path) -> None:
    """Cached, because the Python API loads the settings on every call."""
    print(printable(f"codriver: using settings from {path}"), file=sys.stderr)


def _get_overridden_exclusions(source: dict[str, Any], settings: Settings) -> list[str]:
    """A source of higher precedence replaces allowed targets, but never an exclusion."""
    scope = _convert_settings({key: source[key] for key in source.keys() & {"allow", "scope_file"}})
    targets = [target for target in scope.allow if target not in settings.allow]
    if scope.scope_file and scope.scope_file != settings.scope_file:
        from codriver.sandbox.scope import read_scope_file

        targets += read_scope_file(scope.scope_file)
    return select_exclusions(targets) if targets else []


def _convert_settings(values: dict[str, Any]) -> Settings:
    _require_known_keys(values, KEYS, "settings")
    values = values | {"explicit_keys": frozenset(values)}
    if isinstance(values.get("allow"), str):
        values["allow"] = split_targets(values["allow"])
    tables = {name: values.pop(name) for name in NETWORK_ADAPTERS if name in values}
    values["adapter_tables"] = {name: _list_tables(name, value) for name, value in tables.items()}
    values["mcp"] = [
        convert_table({"name": f"mcp{number}"} | table, McpServerSettings, "[[mcp]]")
        for number, table in enumerate(_list_tables("mcp", values.get("mcp", ())), 1)
    ]
    return convert_table(values, Settings, "settings")


def _list_tables(name: str, value: object) -> Sequence[dict[str, Any]]:
    tables = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"settings: {name} is {value!r}; give a table")
    return cast(Sequence[dict[str, Any]], tables)


def split_targets(text: str) -> list[str]:
    """Splits on whitespace and commas, except for the commas in a list of ports."""
    return [target for target in re.split(r"\s+|,(?!\d+(?:-\d+)?(?:[,\s]|$))", text) if target]


def convert_table(values: dict[str, Any], table_type: type[Table], source: str) -> Table:
    """Validates `values` against `table_type`. Errors name `source` and the key."""
    _require_known_keys(values, table_type.__struct_fields__, source)
    try:
        return msgspec.convert(values, table_type, strict=False, dec_hook=_decode_path)
    except msgspec.ValidationError as error:
        message = str(error)
    if missing := re.search(r"required field `(\w+)`", message):
        message = f"`{missing[1]}` is not set; give --{missing[1]}, or set it in codriver.toml"
    elif mismatch := re.fullmatch(r"Expected `(\w+)[^`]*`( [<>]= \S+)?.* at `\$\.(\w+).*", message):
        expected, bound, key = mismatch.groups("")
        message = f"{key} is {values[key]!r}; give {TYPE_NAMES.get(expected, expected)}{bound}"
    raise UsageError(f"{source}: {message}")


def _decode_path(_: type, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError("Expected `path`")
    return Path(os.path.expanduser(value)).absolute()


def _require_known_keys(values: dict[str, Any], keys: Iterable[str], source: str) -> None:
    for key in values.keys() - set(keys):
        similar = difflib.get_close_matches(key, keys, n=1)
        hint = f"did you mean `{similar[0]}`?" if similar else f"the keys are {', '.join(keys)}"
        raise UsageError(f"{source}: unknown key `{printable(key)}`; {hint}")


def read_environment(keys: Iterable[str], prefix: str = "CODRIVER") -> dict[str, Any]:
    variables = {key: os.environ.get(f"{prefix}_{key}".upper(), "").strip() for key in keys}
    return {key: value for key, value in variables.items() if value}


def _read_file(path: Path) -> ConfigFile:
    path = path.absolute()
    try:
        content = path.read_bytes()
        values = _normalise_table(tomllib.loads(content.decode("utf-8-sig")), path.parent)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    _require_known_keys(values, KEYS, str(path))
    return ConfigFile(path, content, values)


def _normalise_table(value: Any, directory: Path) -> Any:
    """Normalises the keys of every table, and resolves its paths against `directory`."""
    if isinstance(value, list):
        return [_normalise_table(item, directory) for item in value]
    if not isinstance(value, dict):
        return value
    keys = (key.lower().replace("-", "_") for key in value)
    table = dict(zip(keys, _normalise_table([*value.values()], directory), strict=True))
    if len(table) < len(value):
        raise UsageError("a key is set twice, in two spellings; keep one")
    for key in table.keys() & PATH_KEYS:
        if isinstance(table[key], str):
            table[key] = directory / os.path.expanduser(table[key])
    return table
