"""A minimal DNS codec for a stub resolver's queries. No query packet is forwarded."""

import asyncio
import socket
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from codriver.sandbox.scope.address_policy import decode_address, encode_address

A, AAAA = 1, 28
NOERROR, NXDOMAIN, REFUSED = 0, 3, 5
TTL_SECONDS = 30
# This many records fit in a 512-byte reply with the longest name.
MAX_ANSWERS = 8
HEADER = struct.Struct("!6H")

# Slow lookups must not exhaust the default executor.
_resolver_pool = ThreadPoolExecutor(32, "lookup")


class Query(NamedTuple):
    name: str
    record_type: int
    id: int
    question: bytes

    def build_reply(self, code: int, addresses: Iterable[int] = ()) -> bytes:
        version = {A: 4, AAAA: 6}.get(self.record_type)
        answers = [it for it in map(decode_address, sorted(addresses)) if it.version == version]
        records = [
            struct.pack("!HHHIH", 0xC00C, self.record_type, 1, TTL_SECONDS, len(address.packed))
            + address.packed
            for address in answers[:MAX_ANSWERS]
        ]
        header = HEADER.pack(self.id, 0x8180 | code, 1, len(records), 0, 0)
        return header + self.question + b"".join(records)


def parse_query(packet: bytes) -> Query:
    labels = []
    offset = HEADER.size
    while offset < len(packet) and 0 < packet[offset] < 64:
        labels.append(packet[offset + 1 : offset + 1 + packet[offset]])
        offset += 1 + packet[offset]
    if len(packet) < offset + 5 or packet[offset] != 0:
        raise ValueError("not a DNS query")
    name = b".".join(labels).lower().decode("ascii", "replace")
    record_type = int.from_bytes(packet[offset + 1 : offset + 3])
    return Query(name, record_type, int.from_bytes(packet[:2]), packet[HEADER.size : offset + 5])


async def resolve_name(name: str) -> set[int]:
    """Uses the host's resolver, so that its hosts file and a VPN's DNS apply."""
    try:
        entries = await asyncio.get_running_loop().run_in_executor(
            _resolver_pool, socket.getaddrinfo, name, None, 0, socket.SOCK_STREAM
        )
    except (OSError, UnicodeError):
        return set()
    return {encode_address(str(entry[4][0])) for entry in entries}
