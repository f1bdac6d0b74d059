"""Parses and formats the targets of a scope. No I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_interface
from typing import NamedTuple

from codriver.errors import UsageError
from codriver.sandbox.scope.foreign_formats import describe_nmap_pattern

PACKAGES = "packages"
INTERNET = "internet"
LISTEN = "listen"
KEYWORDS = (PACKAGES, INTERNET, LISTEN)
# Marks a target as intended, so that no check for ambiguity or typing errors applies to it.
CONFIRMATION_PREFIX = "+"
MAX_TARGETS = 10_000
MAX_TARGET_LENGTH = 2048

Address = IPv4Address | IPv6Address
Ports = tuple[tuple[int, int], ...]

SYNTAX_HINT = "give an address, a CIDR, a range or a host name, with an optional :PORT"
URL_PORTS = {"http": "80", "https": "443", "ws": "80", "wss": "443", "ssh": "22", "ftp": "21"}
DNS_LABEL = re.compile(r"(?!-)[a-z0-9_-]{1,63}(?<!-)")
EXCLUSION_PREFIX = re.compile(r"(?:!|-(?=\S)|exclude[sd]?(?::\s*|\s+))\s*")
# If these were host names, `10.0.0.0/24 except 10.0.0.5` would allow 10.0.0.5.
EXCLUSION_WORDS = re.compile(r"exclud(?:e[sd]?|ing)|except|not|but|without")


class Target(NamedTuple):
    """One entry of a scope: a keyword, a host name, or the addresses in `span`."""

    host: str
    span: tuple[Address, Address] | None = None
    # Empty means every port and protocol.
    ports: Ports = ()
    excluded: bool = False

    def __str__(self) -> str:
        ports = ",".join(str(low) if low == high else f"{low}-{high}" for low, high in self.ports)
        host = f"[{self.host}]" if ports and ":" in self.host else self.host
        return "!" * self.excluded + host + (f":{ports}" if ports else "")

    @property
    def is_name(self) -> bool:
        return self.span is None and self.host not in KEYWORDS

    @property
    def is_wildcard(self) -> bool:
        return self.host.startswith("*.")

    @property
    def name(self) -> str:
        return self.host.rstrip(".")

    def matches_name(self, name: str) -> bool:
        """`*.example.com` covers every name below example.com, but not example.com itself."""
        if self.is_wildcard:
            return name.endswith(self.host[1:])
        return self.is_name and name == self.name

    def contains_target(self, other: "Target") -> bool:
        """Whether every host of `other` is a host of this target. Ports are not compared."""
        if self.span and other.span:
            return (
                self.span[0].version == other.span[0].version
                and int(self.span[0]) <= int(other.span[0])
                and int(other.span[1]) <= int(self.span[1])
            )
        return self.matches_name(other.name)


def normalise_targets(targets: Iterable[str]) -> list[str]:
    scope = list(dict.fromkeys(str(parse_target(target)) for target in targets))
    if len(scope) > MAX_TARGETS:
        raise UsageError(f"the scope has over {MAX_TARGETS} targets; merge some into CIDRs")
    return scope


def get_exclusions(scope: Iterable[str]) -> list[str]:
    """The exclusions of a normalised scope, each with its `!`."""
    return [target for target in scope if target.startswith("!")]


def format_scope(targets: Iterable[str]) -> str:
    """One line with the allowed targets, and a second with the exclusions if there are any."""
    scope = normalise_targets(targets)
    allowed = ", ".join(target for target in scope if not target.startswith("!"))
    excluded = ", ".join(target[1:] for target in get_exclusions(scope))
    lines = [f"Allowed: {allowed or 'nothing (no network)'}"]
    return "\n".join(lines + [f"Excluded: {excluded}"] * bool(excluded))


def allows_ipv6(targets: Iterable[Target]) -> bool:
    return any(t.span and t.span[0].version == 6 and not t.excluded for t in targets)


def parse_target(target: str) -> Target:
    try:
        if len(target) > MAX_TARGET_LENGTH:
            raise ValueError(f"it is over {MAX_TARGET_LENGTH} characters long")
        return _parse_entry(target.strip().lower().removeprefix(CONFIRMATION_PREFIX))
    except ValueError as error:
        raise UsageError(f"{target[:80]!r} is not a target: {error}") from None


def _parse_entry(text: str) -> Target:
    prefix = EXCLUSION_PREFIX.match(text)
    excluded = bool(prefix)
    host, ports = _split_host_and_ports(text[prefix.end() :] if prefix else text, excluded)
    if EXCLUSION_WORDS.fullmatch(host):
        raise ValueError("write an exclusion as !TARGET")
    if host in KEYWORDS:
        if excluded or (host == PACKAGES and ports) or (host == LISTEN and not ports):
            raise ValueError(f"the keywords are {PACKAGES}, {INTERNET}[:PORT] and {LISTEN}:PORT")
        return Target(host, None, ports)
    # Text that starts or ends like an address is parsed as one, so that a typing error fails.
    is_numeric = re.fullmatch(r"(\d+\.){3}[^.]*|\d(.*\.)?[\d\s*–-]*|0x[0-9a-f]+", host)
    try:
        if is_numeric or ":" in host or "/" in host:
            return Target(*_parse_address_range(host), ports, excluded)
        return Target(_parse_host_name(host), None, ports, excluded)
    except ValueError as error:
        fix = describe_nmap_pattern(host, "!" * excluded, str(Target("", ports=ports)))
        raise ValueError(fix or error) from None


def _split_host_and_ports(text: str, is_exclusion: bool = False) -> tuple[str, Ports]:
    if url := re.fullmatch(r"([a-z][a-z0-9+]*)://(?:[^/?#\\\s]*@)?([^/?#\\]+)([/?#]\S*)?", text):
        host, ports = _split_host_and_ports(url[2])
        # An excluded URL without a port excludes every port of its host.
        if ports or is_exclusion:
            return _escape_keyword(host), ports
        if url[1] not in URL_PORTS:
            raise ValueError(f"the port of {url[1]}:// is not known; add :PORT")
        return _escape_keyword(host), _parse_ports(URL_PORTS[url[1]])
    if match := re.fullmatch(r"\[([^]]*:[^]]*)\](?::(.*))?|([^:]*):([^:]*)", text):
        port_text = match[2] if match[1] else match[4]
        return match[1] or match[3], () if port_text is None else _parse_ports(port_text)
    return text, ()


def _parse_ports(text: str) -> Ports:
    ports = set()
    for part in text.split(","):
        match = re.fullmatch(r"([1-9][0-9]{0,4})(?:-([1-9][0-9]{0,4}))?", part.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
            raise ValueError("give ports from 1 to 65535, such as :443 or :80,8000-8100")
        ports.add((int(match[1]), int(match[2] or match[1])))
    return tuple(sorted(ports))


def _parse_address_range(text: str) -> tuple[str, tuple[Address, Address]]:
    if re.search(r"(^|[./-])0[0-9x]", text) and ":" not in text:
        raise ValueError("programs disagree on numbers with a leading 0; write it without")
    if wildcard := re.fullmatch(r"((?:[0-9]+\.){1,3})\*(?:\.\*)*", text):
        text = text.replace("*", "0") + f"/{8 * wildcard[1].count('.')}"
    if "/" in text:
        return _parse_cidr(text)
    start, *end = re.split(r"\s*[-–]\s*", text, maxsplit=1)
    first = _parse_address(start)
    if not end:
        return str(first), (first, first)
    is_last_octet = first.version == 4 and end[0].isdigit()
    last = _parse_address(f"{start.rpartition('.')[0]}.{end[0]}" if is_last_octet else end[0])
    if first.version != last.version or int(first) > int(last):
        raise ValueError("a range runs from the lower address to the higher")
    return str(first) if first == last else f"{first}-{last}", (first, last)


def _parse_cidr(text: str) -> tuple[str, tuple[Address, Address]]:
    first = _parse_address(text.partition("/")[0])
    try:
        network = ip_interface(text).network
    except ValueError:
        raise ValueError("what follows the / is not a prefix length") from None
    if first != network[0]:
        raise ValueError(f"write {network} for the network, or {first} for the one host")
    return str(network) if network.num_addresses > 1 else str(first), (first, network[-1])


def _parse_address(text: str) -> Address:
    if "%" not in text:
        with suppress(ValueError):
            address = ip_address(text)
            return getattr(address, "ipv4_mapped", None) or address
    raise ValueError(SYNTAX_HINT)


def _parse_host_name(text: str) -> str:
    wildcard = "*." if text.startswith("*.") else ""
    name = text.removeprefix(wildcard).removesuffix(".")
    if not name.isascii():
        raise ValueError("write an international name in its xn-- form")
    if not is_host_name(name):
        raise ValueError(SYNTAX_HINT)
    return _escape_keyword(wildcard + name)


def is_host_name(name: str) -> bool:
    labels = name.split(".")
    return len(name) <= 253 and all(map(DNS_LABEL.fullmatch, labels)) and not labels[-1].isdigit()


def _escape_keyword(name: str) -> str:
    """A host named `internet` or `exclude` gets a trailing dot, to differ from the keyword."""
    return f"{name}." if name in KEYWORDS or EXCLUSION_WORDS.fullmatch(name) else name
