"""Forwards inbound TCP ports to the sandbox, for a target that connects back.

The listeners are on the host, where a VPN terminates, and each connection is piped into the
sandbox's namespace. The firewall needs no inbound rule, and ports can change at run time.
"""

import asyncio
import os
import socket
from asyncio.subprocess import DEVNULL
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, suppress
from ipaddress import ip_address

from codriver.errors import UsageError
from codriver.sandbox.scope.address_policy import encode_address

MAX_PORTS = 100
MAX_CONNECTIONS = 32
RELAY_SOURCE = """
import os, socket, sys, threading
target = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def forward_input():
    while data := os.read(0, 65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)
threading.Thread(target=forward_input, daemon=True).start()
while data := target.recv(65536):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""
RELAY_COMMAND = ("python3", "-I", "-S", "-c", RELAY_SOURCE)


class PortForwarder:
    """`build_exec_argv(*argv)` returns the host command that runs `argv` in the sidecar."""

    def __init__(
        self, build_exec_argv: Callable[..., list[str]], is_peer_allowed: Callable[[int], bool]
    ) -> None:
        self.sandbox_address = "127.0.0.1"
        self._build_exec_argv = build_exec_argv
        self._is_peer_allowed = is_peer_allowed
        self._listeners: dict[int, asyncio.Task[None]] = {}
        self._relays: dict[asyncio.Task[None], tuple[int, int]] = {}

    def open_ports(self, ports: set[int]) -> None:
        """Opens every port in `ports`, or none if one fails."""
        if len(ports) > MAX_PORTS:
            raise UsageError(f"the scope listens on over {MAX_PORTS} ports; list fewer")
        with ExitStack() as stack:
            new_ports = ports - self._listeners.keys()
            servers = {port: stack.enter_context(_create_listener(port)) for port in new_ports}
            stack.pop_all()
        for port, server in servers.items():
            self._listeners[port] = _start_task(server, self._accept_peers(server, port))

    async def retain_ports(self, ports: set[int]) -> None:
        """Closes the other ports, and the connections of peers that are no longer allowed."""
        tasks = [self._listeners.pop(port) for port in self._listeners.keys() - ports]
        for relay, (peer_address, port) in self._relays.items():
            if port not in ports or not self._is_peer_allowed(peer_address):
                tasks.append(relay)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _accept_peers(self, server: socket.socket, port: int) -> None:
        while True:
            with suppress(ConnectionError):
                connection, peer = await asyncio.get_running_loop().sock_accept(server)
                address = ip_address(peer[0])
                peer_address = encode_address(getattr(address, "ipv4_mapped", None) or address)
                if self._is_peer_allowed(peer_address) and len(self._relays) < MAX_CONNECTIONS:
                    relay = _start_task(connection, self._relay_connection(connection, port))
                    self._relays[relay] = (peer_address, port)
                    relay.add_done_callback(self._relays.pop)
                else:
                    connection.close()

    async def _relay_connection(self, connection: socket.socket, port: int) -> None:
        connection.setblocking(True)
        argv = self._build_exec_argv(*RELAY_COMMAND, self.sandbox_address, str(port))
        descriptor = connection.fileno()
        relay = await asyncio.create_subprocess_exec(
            *argv, stdin=descriptor, stdout=descriptor, stderr=DEVNULL, start_new_session=True
        )
        try:
            await relay.wait()
        finally:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            with suppress(ProcessLookupError):
                relay.kill()
            await relay.wait()


def _start_task(owned: socket.socket, coroutine: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """Closes `owned` when the task ends."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(lambda _: owned.close())
    return task


def _create_listener(port: int) -> socket.socket:
    is_dual_stack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    try:
        server = socket.create_server(("", port), family=family, dualstack_ipv6=is_dual_stack)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(f"cannot listen on port {port}: {reason}; choose another port") from None
    server.setblocking(False)
    return server
