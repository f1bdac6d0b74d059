"""Notes about the active scope, for the room and the model."""

import socket
from collections.abc import Iterator
from contextlib import suppress

from codriver.sandbox.scope.address_policy import Span, decode_address
from codriver.sandbox.scope.enforcer import ScopeEnforcer
from codriver.sandbox.scope.sidecar_client import NetworkAccess
from codriver.sandbox.scope.targets import KEYWORDS, LISTEN, PACKAGES, Target, allows_ipv6


def build_notes(enforcer: ScopeEnforcer) -> Iterator[str]:
    reachable, interfaces = enforcer.policy.reachable_spans, enforcer.network.interfaces
    is_relayed = enforcer.network.access is NetworkAccess.RELAYED
    allowed = [t for t in enforcer.targets if t.host not in KEYWORDS and not t.excluded]
    yield from (_describe_listener(t, reachable) for t in enforcer.targets if t.host == LISTEN)
    if Target(PACKAGES) in enforcer.targets:
        yield "apt-get and pip can install packages; run apt-get update first."
    if reachable and is_relayed:
        yield "SYN scans and pings would mislead on this network: use nmap -sT -Pn."
    if any(target.ports for target in allowed):
        yield "A host allowed by port answers no ping: use nmap -Pn -p with its ports."
    if any(t.host.startswith(("127.", "localhost")) or t.host == "::1" for t in allowed):
        yield "Loopback addresses mean the sandbox itself; the host needs its LAN address."
    if allows_ipv6(allowed) and not any(interface.is_tap for interface in interfaces):
        if is_relayed:
            yield "No IPv6 here; it needs a new sandbox with that address in scope."
        elif not any(":" in gateway for interface in interfaces for gateway in interface.gateways):
            yield "No IPv6 here until codriver is restarted with that address in scope."
    answers = enforcer.initial_addresses
    if unresolved := sorted({t.name for t in enforcer.targets if answers.get(t.name) == set()}):
        yield f"These names did not resolve when given: {', '.join(unresolved[:5])}."


def _describe_listener(listen: Target, reachable: list[Span]) -> str:
    sources = [_get_source_address(str(decode_address(high))) for _, high in reachable[:64]]
    endpoints = [str(listen._replace(host=source)) for source in dict.fromkeys(sources) if source]
    if not endpoints:
        return f"Nobody can call {listen}: no host in scope has a route."
    return (
        f"Hosts in scope can call back to {' or '.join(endpoints[:3])} (TCP); "
        "listen on that port on 0.0.0.0."
    )


def _get_source_address(destination: str) -> str | None:
    """The source address of the host's route to `destination`. No packet is sent."""
    family = socket.AF_INET6 if ":" in destination else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((destination, 9))
        return str(probe.getsockname()[0])
    return None
