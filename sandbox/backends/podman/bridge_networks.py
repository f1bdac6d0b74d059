"""One podman network per sandbox, so that no sandbox receives the broadcasts of another."""

import json
import random
import re
import sys
from collections.abc import Iterable
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.scope.address_policy import get_literal_spans, parse_spans, subtract_spans
from codriver.sandbox.scope.targets import Target, allows_ipv6

# Fixed pools let a sidecar protect the subnets of sandboxes that are created after it. The first is
# reserved for benchmarks, so it rarely holds targets. The second is podman's default pool.
IPV4_POOLS = ("198.19.0.0/16", "10.89.0.0/16")
IPV6_PREFIX = "fd63:6f64:7276"
SUBNET_PREFIX_LENGTH = 24
# Shorter prefixes are default routes, such as a VPN's 0.0.0.0/1.
MIN_ROUTE_PREFIX_LENGTH = 8
# The networks that earlier versions connected all sidecars to.
SHARED_NETWORKS = ("podman", "codriver-ipv6")
CREATE_ATTEMPTS = 4


class BridgeNetworks:
    def __init__(self, podman: Podman, container_name: str, label_options: list[str]) -> None:
        self._podman = podman
        # The IPv4 network and the dual-stack network.
        self._names = (f"{container_name}-net", f"{container_name}-net6")
        self._labels = label_options
        self._subnets: dict[str, list[str]] = {}

    async def load_subnets(self) -> None:
        """Call this before the other methods."""
        networks = json.loads(await self._podman.run_command("network", "ls", "--format=json"))
        self._subnets = {
            network["name"]: [subnet["subnet"] for subnet in network.get("subnets") or ()]
            for network in networks
        }

    async def remove_networks(self) -> None:
        """The sidecar must be removed first."""
        await self.load_subnets()
        if names := [name for name in self._names if name in self._subnets]:
            await self._podman.run_command("network", "rm", *names)

    async def inspect_sidecar(self, sidecar: str) -> Any:
        return json.loads(await self._podman.run_command("container", "inspect", sidecar))[0]

    def is_managed(self, network: str) -> bool:
        """Whether codriver selects `network` for the mode `bridge`."""
        return network in (*SHARED_NETWORKS, *self._names)

    def get_sandbox_subnets(self) -> list[str]:
        """Every subnet that can contain a sandbox."""
        shared = [subnet for name in SHARED_NETWORKS for subnet in self._subnets.get(name, [])]
        return [*IPV4_POOLS, f"{IPV6_PREFIX}::/48", *shared]

    async def ensure_network(self, targets: list[Target]) -> str:
        """Returns the name of the sandbox's network, after creating it if it does not exist."""
        # IPv6 is on demand, because podman enables IPv6 forwarding on the host for it.
        ipv6 = allows_ipv6(targets)
        name = self._names[ipv6]
        attempts_left = CREATE_ATTEMPTS
        while name not in self._subnets:
            used = [subnet for subnets in self._subnets.values() for subnet in subnets]
            subnet = choose_subnet(used + read_host_routes(), targets)
            subnets = [str(subnet)]
            if ipv6:
                subnets.append(f"{IPV6_PREFIX}:{int(subnet[0]) >> 8 & 0xFFFF:x}::/64")
            options = ["--disable-dns", *self._labels, *(f"--subnet={item}" for item in subnets)]
            try:
                await self._podman.run_command("network", "create", *options, name)
                self._subnets[name] = subnets
            except SandboxError:
                # Another process may have taken the subnet since the networks were listed.
                if not (attempts_left := attempts_left - 1):
                    raise
                await self.load_subnets()
        return name

    async def reconnect_sidecar(self, sidecar: str, targets: list[Target]) -> None:
        """Moves a stopped sidecar off a shared network, or to IPv6 if `targets` need it."""
        details = await self.inspect_sidecar(sidecar)
        connected = set(details["NetworkSettings"].get("Networks") or ())
        is_managed = all(map(self.is_managed, connected))
        if details["HostConfig"]["NetworkMode"] != "bridge" or not is_managed:
            return
        if connected == {self._names[1]}:
            return
        name = await self.ensure_network(targets)
        for other in connected - {name}:
            await self._podman.run_command("network", "disconnect", other, sidecar)
        if name not in connected:
            await self._podman.run_command("network", "connect", name, sidecar)


def choose_subnet(used: Iterable[str], targets: Iterable[Target]) -> IPv4Network:
    """A subnet that overlaps neither `used` nor a target that lies within a pool."""
    used_spans = parse_spans(used)
    target_spans = [span for target in targets for span in get_literal_spans(target)]
    for pool, (first, last) in zip(IPV4_POOLS, parse_spans(IPV4_POOLS), strict=True):
        inside = [(low, high) for low, high in target_spans if first <= low and high <= last]
        size = 1 << 32 - SUBNET_PREFIX_LENGTH
        free = [
            start
            for low, high in subtract_spans(parse_spans([pool]), used_spans + inside)
            for start in range(low + -low % size, high - size + 2, size)
        ]
        if free:
            # Random, so that concurrent starts rarely choose the same subnet.
            return IPv4Network((random.SystemRandom().choice(free), SUBNET_PREFIX_LENGTH))
    raise SandboxError(
        f"no subnet is free in {' or '.join(IPV4_POOLS)}; remove unused sandboxes, "
        "or create a podman network and pass its name to --network"
    )


def read_host_routes() -> list[str]:
    """The IPv4 destinations in all routing tables. podman checks only interface addresses."""
    if sys.platform != "linux":
        return []
    trie = Path("/proc/thread-self/net/fib_trie").read_text()
    return [
        f"{address}/{length}"
        for address, routes in re.findall(r"\|-- (\S+)\n((?: +/.*\n)+)", trie)
        for length in re.findall(r"/(\d+)", routes)
        if int(length) >= MIN_ROUTE_PREFIX_LENGTH
    ]
