"""Computes the addresses that a scope allows, given the host's topology. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from codriver.sandbox.scope.targets import INTERNET, Address, Ports, Target

# An inclusive range of encoded addresses. The gap before IPv6 keeps a span within one family.
Span = tuple[int, int]
IPV6_START = 1 << 33


def encode_address(address: Address | str) -> int:
    address = ip_address(address)
    return int(address) + (IPV6_START if address.version == 6 else 0)


def decode_address(address: int) -> Address:
    return IPv4Address(address) if address < IPV6_START else IPv6Address(address - IPV6_START)


def parse_spans(networks: Iterable[str]) -> list[Span]:
    parsed = (ip_network(network, strict=False) for network in networks)
    return [(encode_address(network[0]), encode_address(network[-1])) for network in parsed]


# Link-local ranges and the clouds' metadata services, which no host name can allow.
LINK_LOCAL = parse_spans(
    ["169.254.0.0/16", "fe80::/10", "100.100.100.200", "168.63.129.16", "fd00:ec2::254"]
)
NON_UNICAST = parse_spans(["0.0.0.0/8", "127.0.0.0/8", "224.0.0.0/3", "::/96", "ff00::/8"])
NEVER_RESOLVED = LINK_LOCAL + NON_UNICAST
NOT_PUBLIC = parse_spans(
    ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15"]
    + ["192.0.0.0/24", "192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"]
    + ["2001::/23", "2001:db8::/32", "2002::/16"]
)
UNICAST = parse_spans(["0.0.0.0/0", "2000::/3"])


@dataclass
class HostTopology:
    # The host, the model server and the container network: denied unless listed explicitly.
    protected_addresses: list[Span] = field(default_factory=list)
    # The networks of the host's interfaces, which can have public addresses.
    lans: list[Span] = field(default_factory=list)

    def get_public_spans(self) -> list[Span]:
        return subtract_spans(UNICAST, NOT_PUBLIC + self.lans + self.get_protected_spans())

    def get_protected_spans(self) -> list[Span]:
        return self.protected_addresses + NEVER_RESOLVED


@dataclass
class AddressPolicy:
    """Address spans by port ranges. The empty key means every port and protocol."""

    allowed: dict[Ports, list[Span]]
    excluded: dict[Ports, list[Span]]

    @cached_property
    def reachable_spans(self) -> list[Span]:
        """Every address with at least one allowed port."""
        allowed = [span for spans in self.allowed.values() for span in spans]
        return subtract_spans(allowed, self.excluded.get((), []))


def build_policy(
    targets: Iterable[Target],
    topology: HostTopology,
    initial_addresses: Mapping[str, set[int]],
    later_addresses: Mapping[str, set[int]],
) -> AddressPolicy:
    """`initial_addresses` are the DNS answers from when each name was added to the scope."""
    allowed: dict[Ports, list[Span]] = defaultdict(list)
    excluded: dict[Ports, list[Span]] = defaultdict(list)
    protected = topology.get_protected_spans()
    for target in targets:
        literal = get_literal_spans(target)
        initial = _get_resolved_spans(target, initial_addresses)
        later = _get_resolved_spans(target, later_addresses)
        if target.excluded:
            excluded[target.ports] += literal + initial + later
        elif target.host == INTERNET:
            allowed[target.ports] += topology.get_public_spans()
        elif literal:
            # A range allows protected addresses only if it is within their protected range.
            low, high = literal[0]
            denied = [span for span in protected if not span[0] <= low <= high <= span[1]]
            allowed[target.ports] += subtract_spans(literal, denied)
        elif target.is_name:
            # DNS rebinding could later point the name at a protected address.
            allowed[target.ports] += subtract_spans(initial, NEVER_RESOLVED)
            allowed[target.ports] += subtract_spans(later, protected)
    return AddressPolicy(
        {ports: merge_spans(spans) for ports, spans in allowed.items() if spans},
        {ports: merge_spans(spans) for ports, spans in excluded.items() if spans},
    )


def get_literal_spans(target: Target) -> list[Span]:
    return [(encode_address(target.span[0]), encode_address(target.span[1]))] if target.span else []


def _get_resolved_spans(target: Target, answers: Mapping[str, set[int]]) -> list[Span]:
    names = answers if target.is_wildcard else [target.name]
    matching = filter(target.matches_name, names)
    return to_spans(address for name in matching for address in answers.get(name, ()))


def to_spans(addresses: Iterable[int]) -> list[Span]:
    return [(address, address) for address in addresses]


def contains_address(spans: Iterable[Span], address: int) -> bool:
    return any(low <= address <= high for low, high in spans)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for low, high in sorted(spans):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def subtract_spans(spans: Iterable[Span], removed: Iterable[Span]) -> list[Span]:
    remaining = []
    pending = merge_spans(removed)[::-1]
    for low, high in merge_spans(spans):
        while pending and pending[-1][0] <= high:
            if low < pending[-1][0]:
                remaining.append((low, pending[-1][0] - 1))
            low = max(low, pending[-1][1] + 1)
            if pending[-1][1] > high:
                break
            pending.pop()
        if low <= high:
            remaining.append((low, high))
    return remaining
