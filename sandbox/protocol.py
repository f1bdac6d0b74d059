"""A sandbox's specification, results and errors, and the interface that the task loop uses."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct, field

from codriver import defaults
from codriver.errors import CodriverError, ServiceError, UsageError
from codriver.sandbox.redaction import Redactor

WORKSPACE = "/workspace"
MAIN_TERMINAL = "main"


class SandboxError(ServiceError):
    """The backend or the container failed."""


class SandboxLost(SandboxError):
    """The container was killed or removed. The next call restarts it."""


class FileError(CodriverError, OSError):
    """A file in the sandbox cannot be read or written. `errno` is ENOENT if it is missing."""


class TerminalError(UsageError):
    """A terminal's name is invalid, or its state does not allow the operation."""


class SandboxSpec(Struct, frozen=True, kw_only=True):
    image: str
    home: Path
    # A sandbox with a name is persistent. One without is ephemeral: closing removes it.
    name: str | None = None
    allow: tuple[str, ...] = ()
    # Starts the firewall sidecar even if `allow` is empty, so that the scope can change later.
    guarded: bool = False
    # The network that the firewall sidecar joins.
    network: str = defaults.NETWORK
    # Addresses of codriver's own services, which no scope opens.
    protected_addresses: tuple[str, ...] = ()
    podman_url: str | None = None
    timeout: float = defaults.COMMAND_TIMEOUT
    memory: str = defaults.MEMORY
    processes: int = 1024
    # A hard limit in cores. With None, the sandbox has a low CPU weight and may use every core.
    cpus: float | None = None
    # The free disk space below which the sandbox's writing processes are killed. "0" disables it.
    disk_reserve: str = defaults.DISK_RESERVE
    # The fields that the user set. A persistent sandbox keeps its own value for any other field
    # that has its default value.
    explicit_settings: frozenset[str] = frozenset()


def parse_size(setting: str, value: str) -> int:
    """Converts a number with an optional binary unit, such as "4g", to bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) ?([kmgt]?)i?b?", value.lower())
    if not match:
        raise UsageError(f"{setting} is {value!r}; give a size such as 4g")
    return int(float(match[1]) * (1 << 10 * " kmgt".index(match[2] or " ")))


class InnerStatus(Struct, frozen=True):
    """A non-zero status from inside a command line, which the line's own status may hide."""

    command: str
    exit_code: int


class CommandResult(Struct, frozen=True, kw_only=True):
    exit_code: int | None
    output: str
    timed_out: bool = False
    # The command was interrupted because it waited for input that nobody could give.
    wanted_input: bool = False
    # The shell exited. The next command gets a new one in the same directory.
    shell_lost: bool = False
    inner: tuple[InnerStatus, ...] = ()
    # The file in the sandbox that holds the full output, if the output is long.
    output_path: str | None = None
    # Why the disk guard killed a process or refused an allocation. `output` ends with it too.
    disk_error: str | None = None


class CommandUpdate(Struct, frozen=True, kw_only=True):
    """The state of a command that may outlast a call."""

    command_id: str
    command: str
    terminal: str
    # The output since the previous update, or the screen if `is_screen`.
    output: str
    is_screen: bool = False
    is_waiting: bool = False
    # None while the command runs.
    result: CommandResult | None = None


class TerminalInfo(Struct, frozen=True):
    name: str
    # The running command, unless a person typed it.
    command: str | None
    is_waiting: bool


class TypedCommand(Struct, frozen=True):
    """A command line that a person ran at the prompt."""

    command: str
    exit_code: int | None


class FileStatus(Struct, frozen=True, kw_only=True):
    """A file or directory as an isolated process saw it. Paused tasks store these fields."""

    path: str
    is_directory: bool = field(name="folder")
    size: int
    executable: bool
    modified: str
    # The redacted start of the text, or a directory's entries, one per line.
    head: str


class ChangeScan(Protocol):
    def list_changed_since(self, earlier: Any, /) -> list[str]:
        """The paths created, modified or deleted since an `earlier` scan of the same sandbox."""


class TaskSandbox(Protocol):
    """What the task loop needs. Relative paths start at `cwd`. File methods raise FileError."""

    # The operating system's name.
    system: str
    # The terminal of `run` and `cwd`.
    default_terminal: str

    @property
    def cwd(self) -> str: ...

    @property
    def redactor(self) -> Redactor: ...

    @property
    def scope(self) -> list[str]: ...

    async def run(
        self,
        command: str,
        timeout: float | None = None,
        *,
        on_output: Callable[[str], None] | None = None,
        on_input: Callable[[bool], bool] | None = None,
    ) -> CommandResult:
        """Runs `command` in the shared shell. Cancellation kills the command's processes.

        `on_input(is_secret)` is called when the command waits for terminal input. If it returns
        True, the command may wait for a person.
        """

    async def start_command(
        self,
        command: str,
        terminal: str,
        wait: float,
        timeout: float | None = None,
        *,
        on_output: Callable[[str], None] | None = None,
        on_input: Callable[[bool], bool] | None = None,
        is_attended: bool = False,
    ) -> CommandUpdate:
        """Returns when `command` exits, waits for input, or `wait` seconds have passed.

        The command is killed only after `timeout`, if given, or if this call is cancelled. If
        `is_attended`, a password prompt does not end the wait. Raises TerminalError.
        """

    async def send_input(
        self,
        terminal: str,
        text: str,
        wait: float,
        *,
        on_output: Callable[[str], None] | None = None,
        is_attended: bool = False,
    ) -> CommandUpdate:
        """Types `text` into the command from `start_command`, and waits as that does."""

    async def poll_command(self, command_id: str) -> CommandResult | None:
        """The result with the unread output, or None while the command runs."""

    def list_terminals(self) -> list[TerminalInfo]: ...

    async def exec(self, command: str, timeout: float | None = None) -> CommandResult:
        """Runs `command` in a new bash in /workspace, isolated from the shared shell's state."""

    async def resolve_path(self, path: str) -> str:
        """The absolute form of `path`, with `~` and symbolic links resolved."""

    async def read_bytes(self, path: str, offset: int = 0, limit: int | None = None) -> bytes: ...

    async def write_file(self, path: str, data: str | bytes) -> None: ...

    async def stat_files(
        self, names: Iterable[str], start: str, below: str = ""
    ) -> dict[str, FileStatus]:
        """The status of each name that exists.

        A relative name is looked up in `start`, then in `cwd`, then recursively under `below`,
        which defaults to `start`.
        """

    async def scan_files(self) -> ChangeScan: ...

    async def collect_blocked_targets(self) -> list[str]:
        """The destinations that the firewall blocked since the last call."""
