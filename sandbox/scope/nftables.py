"""Formats an AddressPolicy as nftables rules for the sidecar's network namespace. No I/O.

The rules apply twice. The `output` hook rejects ordinary sockets immediately. Each device's
`egress` hook drops raw frames, which bypass `output`. Neither hook uses conntrack, so a change
also terminates open connections.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from codriver.sandbox.scope.address_policy import (
    IPV6_START,
    AddressPolicy,
    Span,
    decode_address,
    merge_spans,
    parse_spans,
    subtract_spans,
)

RESOLVER_ADDRESS = "127.0.0.53"
PROXY_ADDRESS = "127.0.0.54"
FAMILIES = {"ip": "ipv4_addr", "ip6": "ipv6_addr"}
PORT_PROTOCOLS = "meta l4proto { tcp, udp, sctp }"
NEIGHBOUR_DISCOVERY = "nd-neighbor-solicit, nd-neighbor-advert"
MAX_BLOCKED_ENTRIES = 1024


class NetworkInterface(Struct, frozen=True):
    """A network device of the sidecar."""

    device: str
    mac: str
    # In CIDR notation.
    addresses: list[str]
    gateways: list[str]
    # A tap device leads to slirp4netns or pasta, and not to a bridge.
    is_tap: bool


class PackageProxy(Struct, frozen=True):
    """The proxy's port, and the packet mark that allows its connections to `mirrors`."""

    port: int
    mark: int
    mirrors: list[Span]


def build_ruleset(
    policy: AddressPolicy, interfaces: list[NetworkInterface], proxy: PackageProxy | None
) -> str:
    """One transaction, which replaces the rules and retains the sets of blocked destinations."""
    mirrors, mark = (proxy.mirrors, proxy.mark) if proxy else ([], 0)
    proxy_matches = [f"meta mark {mark} {match}" for match in _format_matches("daddr", mirrors)]
    own_addresses = [span for interface in interfaces for span in _get_own_addresses(interface)]
    inet = {
        "refuse": [
            *_build_recording_rules(),
            "tcp flags & syn == 0 reject with tcp reset",
            "reject with icmpx admin-prohibited",
        ],
        "outbound": [
            "type filter hook output priority 0; policy drop",
            "oif lo accept",
            # Not `fib daddr type local`, whose module WSL2 kernels up to 6.6.87 lack.
            *(f"{match} accept" for match in _format_matches("daddr", own_addresses)),
            f"icmpv6 type {{ nd-router-solicit, {NEIGHBOUR_DISCOVERY} }} accept",
            *(f"{match} accept" for match in proxy_matches),
            *_build_policy_rules(policy, "d", "goto refuse"),
        ],
        "inbound": [
            "type filter hook input priority 0; policy drop",
            "iif lo accept",
            f"icmpv6 type {{ nd-router-advert, {NEIGHBOUR_DISCOVERY} }} accept",
            "ct state related meta l4proto { icmp, icmpv6 } accept",
            "ct state != established drop",
            *(f"{match} accept" for match in _format_matches("saddr", mirrors)),
            *_build_policy_rules(policy, "s", "drop"),
        ],
        "packages": ["type nat hook output priority -100"],
    }
    if proxy:
        redirect = f"dnat ip to {PROXY_ADDRESS}:{proxy.port}"
        inet["packages"].append(f"ip daddr {PROXY_ADDRESS} meta l4proto tcp {redirect}")
    netdev = {
        "refuse": [*_build_recording_rules(), "add @ip_hosts { arp daddr ip }", "drop"],
        "check_scope": [
            # Source routing would forward a packet through an allowed host.
            "ip hdrlength != 5 goto refuse",
            "exthdr rt exists goto refuse",
            # The mark is cleared before a packet filter in the sandbox could read it.
            *(f"{match} meta mark set 0 accept" for match in proxy_matches),
            *_build_policy_rules(policy, "d", "goto refuse"),
        ],
    }
    for index, interface in enumerate(interfaces):
        netdev[f"link{index}"] = [
            f'type filter hook egress device "{interface.device}" priority 0; policy drop',
            *(_build_tap_rules() if interface.is_tap else _build_bridge_rules(interface, policy)),
        ]
    delete_startup_table = "add table netdev shut\ndelete table netdev shut\n"
    return delete_startup_table + _format_table("inet", inet) + _format_table("netdev", netdev)


def _get_own_addresses(interface: NetworkInterface) -> list[Span]:
    return parse_spans(address.partition("/")[0] for address in interface.addresses)


def _build_tap_rules() -> Iterator[str]:
    yield "meta protocol arp accept"
    yield f"icmpv6 type {{ nd-router-solicit, {NEIGHBOUR_DISCOVERY} }} accept"
    yield "goto check_scope"


def _build_bridge_rules(interface: NetworkInterface, policy: AddressPolicy) -> Iterator[str]:
    """Allows only the interface's own source addresses, and neighbour lookups of its peers."""
    own = _get_own_addresses(interface)
    off_link = subtract_spans(policy.reachable_spans, parse_spans(interface.addresses))
    peers = subtract_spans(policy.reachable_spans, off_link) + parse_spans(interface.gateways)
    link_networks = [*interface.addresses, "fe80::/10", "ff02::1:ff00:0/104"]
    on_link = _format_spans("ip6", parse_spans(link_networks))
    yield f"ether saddr != {interface.mac} drop"
    if own_ipv4 := _format_spans("ip", own):
        source_match = f"ether type arp arp saddr ether {interface.mac} arp saddr ip {own_ipv4}"
        if peers_ipv4 := _format_spans("ip", peers):
            yield f"{source_match} arp daddr ip {peers_ipv4} accept"
        yield f"{source_match} arp operation request goto refuse"
        yield f"ether type ip ip saddr {own_ipv4} goto check_scope"
    if own_ipv6 := _format_spans("ip6", own):
        source_match = f"ether type ip6 ip6 saddr {own_ipv6}"
        solicited = peers + parse_spans(["fe80::/10"])
        for message_type, subjects in (("solicit", solicited), ("advert", own)):
            # A raw payload match, because older nft has no field for the target address.
            for low, high in merge_spans(span for span in subjects if span[0] >= IPV6_START):
                target_match = f"@th,64,128 {low - IPV6_START:#x}-{high - IPV6_START:#x}"
                type_match = f"icmpv6 type nd-neighbor-{message_type}"
                yield f"{source_match} ip6 daddr {on_link} {type_match} {target_match} accept"
        yield f"icmpv6 type {{ {NEIGHBOUR_DISCOVERY} }} drop"
        yield f"{source_match} goto check_scope"


def _build_policy_rules(policy: AddressPolicy, direction: str, deny_verdict: str) -> Iterator[str]:
    for table, verdict in ((policy.excluded, deny_verdict), (policy.allowed, "accept")):
        for ports, spans in table.items():
            port_match = f" {PORT_PROTOCOLS} th {direction}port {_format_set(merge_spans(ports))}"
            for match in _format_matches(f"{direction}addr", spans):
                yield f"{match}{port_match if ports else ''} {verdict}"
    yield deny_verdict


def _build_recording_rules() -> Iterator[str]:
    # The kernel's own multicast packets are not reported as blocked.
    yield "ip6 daddr { ff02::2, ff02::16 } drop"
    for family in FAMILIES:
        yield f"add @{family}_hosts {{ {family} daddr }}"
        yield f"{PORT_PROTOCOLS} add @{family}_ports {{ {family} daddr . th dport }}"


def _format_table(table_family: str, chains: dict[str, list[str]]) -> str:
    lines = [f"add table {table_family} codriver", f"flush table {table_family} codriver"]
    lines.append(f"table {table_family} codriver {{")
    for family, address in FAMILIES.items():
        for name, key in (("hosts", address), ("ports", f"{address} . inet_service")):
            options = f"type {key}; flags dynamic; size {MAX_BLOCKED_ENTRIES};"
            lines.append(f"set {family}_{name} {{ {options} }}")
    for name, body in chains.items():
        lines += [f"chain {name} {{", *(f"  {rule};" for rule in body), "}"]
    return "\n".join([*lines, "}", ""])


def _format_matches(field: str, spans: list[Span]) -> list[str]:
    sets = {family: _format_spans(family, spans) for family in FAMILIES}
    return [f"{family} {field} {text}" for family, text in sets.items() if text]


def _format_spans(family: str, spans: list[Span]) -> str:
    selected = [span for span in merge_spans(spans) if (span[0] >= IPV6_START) == (family == "ip6")]
    ranges = [(decode_address(low), decode_address(high)) for low, high in selected]
    return _format_set(ranges) if ranges else ""


def _format_set(ranges: Iterable[tuple[object, object]]) -> str:
    items = [f"{low}" if low == high else f"{low}-{high}" for low, high in ranges]
    return items[0] if len(items) == 1 else f"{{ {', '.join(items)} }}"
