"""The table of hosts and services, built from nmap's XML output. The XML is untrusted. No I/O."""

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass, field
from xml.parsers import expat

from msgspec import Struct
from msgspec.structs import replace

MAX_ROW_COUNT = 10_000
MAX_FIELD_LENGTH = 200
MAX_HOSTNAME_COUNT = 10
MAX_DEPTH = 64


class Service(Struct, frozen=True):
    protocol: str
    port: int
    # "open" or "open|filtered".
    state: str
    name: str = ""
    version: str = ""


class Host(Struct, frozen=True):
    address: str
    hostnames: list[str] = []
    services: list[Service] = []


class HostTable(Struct, frozen=True):
    hosts: list[Host] = []
    # The paths of the XML files.
    sources: list[str] = []
    # Why the table may be incomplete.
    warnings: list[str] = []


@dataclass
class Scan:
    path: str
    started_at: int = 0
    # With the ports in every state, so that a later scan can close one.
    hosts: list[Host] = field(default_factory=list)
    warning: str = ""


class _RejectedDocument(Exception):
    pass


class _ScanParser:
    def __init__(self, path: str) -> None:
        self.scan = Scan(path)
        self.is_nmap = False
        self._elements: list[str] = []
        self._host = Host("")
        self._is_up = True
        self._port: dict[str, str] = {}

    def start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._elements.append(name)
        if len(self._elements) > MAX_DEPTH:
            raise _RejectedDocument(f"its elements are nested deeper than {MAX_DEPTH}")
        match self._elements:
            case ["nmaprun"]:
                self.is_nmap = True
                self.scan.started_at = _parse_integer(attributes.get("start", "")) or 0
            case ["nmaprun", "host"]:
                self._host, self._is_up = Host(""), True
            case ["nmaprun", "host", "status"]:
                # With -Pn, nmap reports every address as up without any response from it.
                is_assumed = attributes.get("reason") == "user-set"
                self._is_up = attributes.get("state") == "up" and not is_assumed
            case ["nmaprun", "host", "address"] if attributes.get("addrtype") != "mac":
                self._host = replace(self._host, address=attributes.get("addr", ""))
            case ["nmaprun", "host", "hostnames", "hostname"] if "name" in attributes:
                self._host.hostnames.append(attributes["name"])
            case ["nmaprun", "host", "ports", "extraports"]:
                self._is_up |= attributes.get("state") == "closed"
            case ["nmaprun", "host", "ports", "port"]:
                self._port = attributes
            case ["nmaprun", "host", "ports", "port", "state" | "service"]:
                self._port |= attributes

    def end_element(self, name: str) -> None:
        match self._elements:
            case ["nmaprun", "host", "ports", "port"]:
                self._add_service(self._port)
            case ["nmaprun", "host"] if self._is_up and self._host.address:
                self.scan.hosts.append(self._host)
        self._elements.pop()

    def start_doctype(self, name: str, system_id: object, public_id: object, subset: int) -> None:
        self.is_nmap = name == "nmaprun"
        # Entities can be declared only there, and expat loads no external DTD.
        if subset:
            raise _RejectedDocument("it has an internal DTD, which nmap never writes")

    def _add_service(self, port: dict[str, str]) -> None:
        if (number := _parse_integer(port.get("portid", ""))) is None or number > 65535:
            return
        name = "/".join(filter(None, map(port.get, ("tunnel", "name"))))
        # Without a response to a probe, nmap takes the name from its table of port numbers.
        if name and port.get("method") == "table":
            name += " (guessed from the port)"
        version = " ".join(filter(None, map(port.get, ("product", "version", "extrainfo"))))
        state = port.get("state", "")
        self._is_up |= state in ("open", "closed")
        self._host.services.append(Service(port.get("protocol", ""), number, state, name, version))


def parse_scan(path: str, data: bytes) -> Scan | None:
    """Return None for other XML. A damaged file gives its complete hosts, and a warning."""
    handler, parser = _ScanParser(path), expat.ParserCreate()
    parser.StartElementHandler = handler.start_element
    parser.EndElementHandler = handler.end_element
    parser.StartDoctypeDeclHandler = handler.start_doctype
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, _RejectedDocument, ValueError, LookupError) as error:
        handler.scan.warning = f"{path} was not read to its end: {error}"
    return handler.scan if handler.is_nmap else None


def merge_scans(scans: Iterable[Scan]) -> HostTable:
    """The latest scan that lists a port decides its state."""
    ordered = sorted(scans, key=lambda scan: (scan.started_at, scan.path))
    hostnames: dict[str, set[str]] = {}
    services: dict[str, dict[tuple[int, str], Service]] = {}
    for host in (host for scan in ordered for host in scan.hosts):
        hostnames.setdefault(host.address, set()).update(host.hostnames)
        known = services.setdefault(host.address, {})
        for service in host.services:
            previous = known.get(key := (service.port, service.protocol))
            # A later scan without -sV must not erase the version.
            has_version = previous and previous.version and previous.state == service.state
            if service.version or not has_version:
                known[key] = service
    warnings = [scan.warning for scan in ordered if scan.warning]
    table, row_count = HostTable([], [scan.path for scan in ordered], warnings), 0
    for address in sorted(services, key=_get_address_key):
        if row_count >= MAX_ROW_COUNT:
            row_count += 1
            break
        rows = [it for _, it in sorted(services[address].items()) if it.state.startswith("open")]
        names = [name[:MAX_FIELD_LENGTH] for name in sorted(hostnames[address])]
        shown = [_truncate_service(it) for it in rows[: MAX_ROW_COUNT - row_count]]
        table.hosts.append(Host(address[:MAX_FIELD_LENGTH], names[:MAX_HOSTNAME_COUNT], shown))
        row_count += len(rows) or 1
    if row_count > MAX_ROW_COUNT:
        table.warnings.append(f"Only the first {MAX_ROW_COUNT} rows are listed.")
    return table


def _truncate_service(service: Service) -> Service:
    names = ("protocol", "state", "name", "version")
    return replace(service, **{name: getattr(service, name)[:MAX_FIELD_LENGTH] for name in names})


def _get_address_key(address: str) -> tuple[int, int, str]:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return 7, 0, address
    return parsed.version, int(parsed), address


def _parse_integer(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 19 else None
