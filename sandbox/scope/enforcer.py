"""Keeps the sidecar's rules consistent with the scope, and answers its DNS and mirror queries."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import ifaddr
import msgspec

from codriver.sandbox.scope import dns, nftables
from codriver.sandbox.scope.address_policy import (
    NEVER_RESOLVED,
    AddressPolicy,
    HostTopology,
    build_policy,
    contains_address,
    decode_address,
    encode_address,
    parse_spans,
    to_spans,
)
from codriver.sandbox.scope.sidecar_client import (
    FirewallBackend,
    NetworkAccess,
    SidecarClient,
    SidecarNetwork,
)
from codriver.sandbox.scope.targets import INTERNET, MAX_TARGETS, PACKAGES, Target, is_host_name

LOOPBACK_NAMES = ("localhost", "sandbox")
MAX_REPORTED_HOSTS = 12
MAX_REPORTED_PORTS = 8


class ScopeEnforcer:
    def __init__(self, backend: FirewallBackend, protected_hosts: Iterable[str]) -> None:
        handlers: dict[str, Any] = {
            "answer_dns_query": self._answer_dns_query,
            "resolve_mirror": self._resolve_mirror,
            "record_blocked": self._record_blocked,
        }
        self.sidecar = SidecarClient(backend, handlers)
        self.network = SidecarNetwork(NetworkAccess.NONE, [], [])
        self.targets: list[Target] = []
        self.policy = AddressPolicy({}, {})
        self.initial_addresses: dict[str, set[int]] = {}
        self._later_addresses: dict[str, set[int]] = {}
        self._backend = backend
        self._protected_hosts = set(protected_hosts)
        self._topology = HostTopology()
        self._proxy: dict[str, Any] = {}
        self._mirror_addresses: set[int] = set()
        self._blocked_ports: dict[str, set[int]] = defaultdict(set)
        self._rules_lock = asyncio.Lock()

    async def start_sidecar(self, targets: list[Target]) -> None:
        """`targets` only select the sidecar's network. `apply_targets` loads the rules."""
        await self.sidecar.start(targets)
        reply = await self.sidecar.send_request("configure_network", nftables.RESOLVER_ADDRESS)
        interfaces = msgspec.convert(reply["interfaces"], list[nftables.NetworkInterface])
        self.network = self._backend.describe_network(interfaces, reply["is_rootless"])
        self.targets, self._proxy = [], {}

    async def apply_targets(self, targets: list[Target]) -> None:
        names = {target.name for target in targets if target.is_name and not target.is_wildcard}
        names |= self._protected_hosts if targets else set()
        # A name retains its initial addresses while it is in scope.
        addresses = {name: known for name in names if (known := self.initial_addresses.get(name))}
        new_names = names - addresses.keys()
        answers = await asyncio.gather(*map(dns.resolve_name, new_names))
        addresses.update(zip(new_names, answers, strict=True))
        if not self._proxy and Target(PACKAGES) in targets:
            address = nftables.PROXY_ADDRESS
            self._proxy = await self.sidecar.send_request("start_package_proxy", address)
        async with self._rules_lock:
            self.targets, self.initial_addresses = targets, addresses
            await self._load_rules()

    async def collect_blocked_targets(self) -> list[str]:
        """The destinations blocked since the last call, each as a target that would allow it."""
        for host, *ports in await self.sidecar.send_request("collect_blocked"):
            self._blocked_ports[host].update(ports)
        # The host's addresses change when a VPN connects.
        if self.targets and self._read_topology() != self._topology:
            async with self._rules_lock:
                await self._load_rules()
        blocked, self._blocked_ports = sorted(self._blocked_ports.items()), defaultdict(set)
        reported = [_format_blocked_target(*entry) for entry in blocked[:MAX_REPORTED_HOSTS]]
        return reported + ["and more hosts"] * (len(blocked) > MAX_REPORTED_HOSTS)

    def is_reachable(self, address: int) -> bool:
        return contains_address(self.policy.reachable_spans, address)

    def _read_topology(self) -> HostTopology:
        host_addresses = [
            (ip.ip if isinstance(ip.ip, str) else ip.ip[0], ip.network_prefix)
            for adapter in ifaddr.get_adapters()
            for ip in adapter.ips
        ]
        protected = parse_spans([ip for ip, _ in host_addresses] + self.network.protected_addresses)
        for name in self._protected_hosts:
            protected += to_spans(self.initial_addresses.get(name, ()))
        lans = parse_spans(f"{address}/{prefix}" for address, prefix in host_addresses)
        return HostTopology(sorted(protected), sorted(lans))

    async def _load_rules(self) -> None:
        self._topology = self._read_topology()
        self.policy = build_policy(
            self.targets, self._topology, self.initial_addresses, self._later_addresses
        )
        proxy = None
        if Target(PACKAGES) in self.targets:
            self._mirror_addresses = set(filter(self._is_not_excluded, self._mirror_addresses))
            mirrors = to_spans(self._mirror_addresses)
            proxy = nftables.PackageProxy(self._proxy["port"], self._proxy["mark"], mirrors)
        ruleset = nftables.build_ruleset(self.policy, self.network.interfaces, proxy)
        await self.sidecar.send_request("run_nft", ruleset)

    def _is_not_excluded(self, address: int) -> bool:
        return not contains_address(self.policy.excluded.get((), []), address)

    def _is_resolvable(self, name: str) -> bool:
        exclusions = (it for it in self.targets if it.excluded and not it.ports)
        return is_host_name(name) and not any(it.matches_name(name) for it in exclusions)

    async def _answer_dns_query(self, packet_hex: str) -> str:
        query = dns.parse_query(bytes.fromhex(packet_hex))
        # Scanners send a reverse lookup for every address, so these are not reported as blocked.
        if query.name.endswith(".arpa"):
            return query.build_reply(dns.NXDOMAIN).hex()
        return query.build_reply(*await self._resolve_in_scope(query.name)).hex()

    async def _resolve_in_scope(self, name: str) -> tuple[int, set[int]]:
        """Returns a DNS response code and the addresses to answer with."""
        if name in LOOPBACK_NAMES:
            return dns.NOERROR, {encode_address("127.0.0.1")}
        # apt asks for a mirror's SRV record first, and does not need one.
        service, _, host = name.partition("._tcp.")
        has_packages = Target(PACKAGES) in self.targets
        if has_packages and service in ("_http", "_https") and host in self._proxy["names"]:
            return dns.NXDOMAIN, set()
        if self._is_resolvable(name):
            in_scope = any(it.matches_name(name) and not it.excluded for it in self.targets)
            if not in_scope and has_packages and name in self._proxy["names"]:
                return dns.NOERROR, {encode_address(nftables.PROXY_ADDRESS)}
            if in_scope or any(target.host == INTERNET for target in self.targets):
                addresses = await dns.resolve_name(name) or self.initial_addresses.get(name)
                if not addresses:
                    return dns.NXDOMAIN, set()
                await self._record_addresses(name, addresses)
                if reachable := set(filter(self.is_reachable, addresses)):
                    return dns.NOERROR, reachable
        await self._record_blocked(name)
        return dns.REFUSED, set()

    async def _record_addresses(self, name: str, addresses: set[int]) -> None:
        async with self._rules_lock:
            later = self._later_addresses
            known = later.get(name, set()) | self.initial_addresses.get(name, set())
            if addresses - known and any(target.matches_name(name) for target in self.targets):
                later[name] = later.pop(name, set()) | addresses
                if len(later) > MAX_TARGETS:
                    del later[next(iter(later))]
                await self._load_rules()

    async def _resolve_mirror(self, name: str) -> list[str]:
        """A configured mirror may have a private address. A redirect target must be public."""
        is_mirror = name in self._proxy["names"]
        if Target(PACKAGES) not in self.targets or not (is_mirror or self._is_resolvable(name)):
            return []
        addresses = {
            address
            for address in await dns.resolve_name(name)
            if self._is_not_excluded(address)
            and not contains_address(NEVER_RESOLVED, address)
            and (is_mirror or contains_address(self._topology.get_public_spans(), address))
        }
        async with self._rules_lock:
            if addresses - self._mirror_addresses:
                self._mirror_addresses |= addresses
                await self._load_rules()
        return [str(decode_address(address)) for address in sorted(addresses)]

    async def _record_blocked(self, name: str, *ports: int) -> None:
        # `name` comes from the sandbox, so only a valid host name is reported.
        if is_host_name(name) and len(self._blocked_ports) <= MAX_REPORTED_HOSTS:
            self._blocked_ports[name].update(ports)


def _format_blocked_target(host: str, ports: set[int]) -> str:
    ranges = tuple((port, port) for port in sorted(ports)[:MAX_REPORTED_PORTS])
    return str(Target(host, ports=ranges)) + " and more ports" * (len(ports) > MAX_REPORTED_PORTS)
