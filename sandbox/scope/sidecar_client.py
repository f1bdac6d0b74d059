"""The host's client for the firewall sidecar, and what it requires of a sandbox backend."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.rpc.bundle import build_program
from codriver.sandbox.rpc.connection import AgentConnection
from codriver.sandbox.rpc.stream import ByteStream
from codriver.sandbox.scope.nftables import NetworkInterface
from codriver.sandbox.scope.targets import Target

REQUEST_TIMEOUT_SECONDS = 60
LOST_MESSAGE = "the firewall sidecar has stopped or does not respond"
# The sidecar's start command. Persistent containers store it, so it cannot change.
START_SOURCE = "import json; exec(json.loads(input()))"
SIDECAR_MODULES = (
    "codriver.containers.firewall.sidecar_agent",
    "codriver.containers.firewall.package_proxy",
    "codriver.sandbox.rpc.frames",
)


class NetworkAccess(Enum):
    NONE = auto()
    # A user-mode network stack carries the traffic, so raw packets would give false results.
    RELAYED = auto()
    RAW = auto()


class SidecarNetwork(NamedTuple):
    access: NetworkAccess
    interfaces: list[NetworkInterface]
    # The backend's own services and the subnets of other sandboxes.
    protected_addresses: list[str]


class FirewallBackend(Protocol):
    """Runs the sidecar: the container that owns a sandbox's network namespace."""

    async def start_sidecar(self, targets: list[Target]) -> ByteStream:
        """Returns the stdio of START_SOURCE, on a network that can reach `targets`."""

    async def stop_sidecar(self) -> None: ...

    async def remove_sidecar(self) -> None: ...

    def describe_network(
        self, interfaces: list[NetworkInterface], is_rootless: bool
    ) -> SidecarNetwork: ...

    def build_exec_argv(self, *argv: str) -> list[str]:
        """The host command that runs `argv` in the sidecar."""


class SidecarClient:
    """`handlers` answer the sidecar's queries, which arrive as events of one open request."""

    def __init__(
        self, backend: FirewallBackend, handlers: dict[str, Callable[..., Awaitable[Any]]]
    ) -> None:
        self._backend, self._handlers = backend, handlers
        self._connection: AgentConnection | None = None
        self._query_tasks: set[asyncio.Task[None]] = set()

    @property
    def is_running(self) -> bool:
        return bool(self._connection and self._connection.is_alive)

    async def start(self, targets: list[Target]) -> None:
        bundle = json.dumps(build_program(*SIDECAR_MODULES)).encode() + b"\n"
        stream = await self._backend.start_sidecar(targets)
        self._connection = await AgentConnection.open(stream, bundle, lost_message=LOST_MESSAGE)
        self._connection.send_request("subscribe", on_event=self._dispatch_query)

    async def stop(self) -> None:
        """The namespace loses its network device when the sidecar exits."""
        connection, self._connection = self._connection, None
        for task in self._query_tasks:
            task.cancel()
        if connection and not await connection.close():
            await self._backend.stop_sidecar()

    async def send_request(self, verb: str, *arguments: Any) -> Any:
        if not self._connection:
            raise SandboxError(LOST_MESSAGE)
        request = self._connection.send_request(verb, *arguments)
        request.set_timeout(REQUEST_TIMEOUT_SECONDS)
        return await request.wait_for_result(object)

    def _dispatch_query(self, query: list[Any]) -> None:
        task = asyncio.create_task(self._answer_query(*query))
        self._query_tasks.add(task)
        task.add_done_callback(self._query_tasks.discard)

    async def _answer_query(self, query_id: int, verb: str, arguments: list[Any]) -> None:
        try:
            reply = [await self._handlers[verb](*arguments), None]
        except (SandboxError, ValueError) as error:
            reply = [None, repr(error)]
        if self._connection:
            self._connection.send_message(query_id, ["reply", *reply])
