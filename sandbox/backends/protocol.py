"""What a container runtime must provide to host a sandbox."""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import NamedTuple, Protocol

from codriver.sandbox.backends.state_directory import StateDirectory
from codriver.sandbox.rpc.connection import AgentConnection, Connect
from codriver.sandbox.scope.sidecar_client import FirewallBackend, NetworkAccess
from codriver.sandbox.streams import ProcessStreamer


class PersistentSandboxInfo(NamedTuple):
    name: str
    image: str
    in_use: bool


class SandboxBackend(ProcessStreamer, Protocol):
    """One sandbox's container, /workspace volume and firewall sidecar.

    The lifecycle methods require the lock of `state`. `build_exec_argv` and `stream_process`
    bypass the agent, so they also work while another process has the sandbox open.
    """

    name: str
    # A persistent container's image may differ from the specification's.
    image: str
    state: StateDirectory
    # Whether a persistent sandbox's container was missing at start, and whether its volume was too.
    recreated: bool
    workspace_recreated: bool

    @property
    def firewall(self) -> FirewallBackend: ...

    async def prepare_start(self) -> None:
        """Raises UsageError for a setting that cannot be applied to an existing container."""

    async def start_container(self, access: NetworkAccess, connect: Connect) -> AgentConnection:
        """Creates or restarts the container, which runs BOOTSTRAP_SOURCE as its first process."""

    async def finish_start(self) -> None:
        """Records that the container exists, and removes orphaned ephemeral sandboxes."""

    async def stop_container(self) -> None: ...

    async def remove_container(self) -> None: ...

    async def remove_container_and_volume(self) -> None: ...

    async def reset_containers(self) -> None:
        """Removes the container and the sidecar. The next start does not report `recreated`."""

    def build_exec_argv(self, argv: Sequence[str], *, terminal: bool = False) -> list[str]:
        """The host command that runs `argv` in the container."""

    async def get_image_id(self) -> str:
        """The ID of the image that the existing container was created from."""

    async def resolve_image_id(self) -> str:
        """The ID of the image that the specification names, or "" if it is absent."""

    async def run_in_image(self, argv: Sequence[str]) -> bytes:
        """The stdout of `argv` in a temporary container of the image, without a network."""

    def stream_helper_process(
        self, argv: Sequence[str], stdin: AsyncIterable[bytes]
    ) -> AsyncIterator[bytes]:
        """Like `run_in_image`, but streaming, and in the sandbox's PID namespace."""
