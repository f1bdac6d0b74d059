"""The hosts of the network tests, in isolated namespaces. See tests/support/namespaces.py."""

import socket
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from codriver.sandbox.scope import dns
from tests.support.namespaces import Namespace

HOST, HOST6 = "10.77.0.1", "fd77::1"
TARGET, TARGET6 = "10.77.0.10", "fd77::10"
NEIGHBOUR = "10.77.0.11"
MODEL_SERVER = "10.77.0.12"
MIRROR = "10.77.0.13"
METADATA = "169.254.169.254"
PUBLIC, PUBLIC_LAN = "11.0.0.1", "11.7.7.2"
VPN_HOST, VPN_TARGET = "10.10.14.2", "10.129.0.5"
GREETING_PORTS = (53, 8000, 8001)


def serve_greeting(connection):
    connection.sendall(b"hello\n")
    while data := connection.recv(4096):
        connection.sendall(data)


@contextmanager
def create_test_network():
    with ExitStack() as stack:
        host, remote, vpn = (stack.enter_context(closing(Namespace())) for _ in range(3))
        host.add_veth_pair("lan0", remote, "eth0")
        host.run_ip(
            f"address add {HOST}/24 dev lan0",
            "address add 11.7.7.1/24 dev lan0",
            f"address add {HOST6}/64 dev lan0 nodad",
            f"route add default via {TARGET}",
            f"route add default via {TARGET6}",
        )
        remote.run_ip(
            *(f"address add {a}/24 dev eth0" for a in (TARGET, NEIGHBOUR, MODEL_SERVER, MIRROR)),
            *(f"address add {a}/32 dev eth0" for a in (METADATA, PUBLIC, PUBLIC_LAN)),
            f"address add {TARGET6}/64 dev eth0 nodad",
            f"route add default via {HOST}",
        )
        host.add_tunnel(vpn)
        host.run_ip(f"address add {VPN_HOST}/23 dev tun0", "route add 10.129.0.0/16 dev tun0")
        vpn.run_ip(f"address add {VPN_TARGET}/32 dev tun0", "route add 10.10.14.0/23 dev tun0")
        topology = SimpleNamespace(
            host=host, remote=remote, vpn=vpn, read_packets=remote.capture_packets("eth0")
        )
        topology.names, topology.dns_queries, topology.host_connections = {}, [], []
        for port in GREETING_PORTS:
            remote.start_server(port, serve_greeting)
            vpn.start_server(port, serve_greeting)
        host.start_server(
            8000,
            lambda connection: (topology.host_connections.append(1), serve_greeting(connection)),
        )

        def getaddrinfo(name, *_):
            topology.dns_queries.append(name)
            if name not in topology.names:
                raise socket.gaierror
            return [(0, 0, 0, "", (address, 0)) for address in topology.names[name]]

        # Only the host's resolver is mocked, because a test cannot change its configuration.
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(dns, "socket", SimpleNamespace(getaddrinfo=getaddrinfo, SOCK_STREAM=1))
        stack.enter_context(host.enter_namespace())
        yield topology


def collect_destinations(topology):
    """The (address, port) pairs that received a packet since the last call."""
    return {(p.destination, p.port) for p in topology.read_packets() if p.protocol != "arp"}


async def probe_endpoints(sandbox, *endpoints):
    """The subset of `endpoints` whose greeting reaches the sandbox."""
    lines = (
        f"(timeout 5 nc -N {host} {port} </dev/null 2>&1 | grep -q hello && echo {index}) &"
        for index, (host, port) in enumerate(endpoints)
    )
    result = await sandbox.exec("\n".join([*lines, "wait"]))
    return {endpoints[int(index)] for index in result.output.split()}
