"""The firewall sidecar's main program: loads rules, and forwards DNS queries to the host.

It exits when its input ends, and the container runtime then removes the network device.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from codriver.sandbox.rpc.frames import CHUNK_BYTES, SCREEN_ID, FrameDecoder, encode_frame

# Each thread blocks on its query, which limits the number of queries pending on the host.
RESOLVER_THREAD_COUNT = 4
NFT_OUTPUT_JSON = 1 << 4
NEIGHBOUR_TIMERS = "base_reachable 200 delay_probe 0 ucast_probes 1 retrans 200 mcast_probes 15"

output_lock = threading.Lock()
pending_queries: dict[int, SimpleQueue[list[Any]]] = {}
query_ids = itertools.count()
subscription_id: int

# The library avoids starting a process for `collect_blocked`, which follows every command.
libnftables = ctypes.CDLL("libnftables.so.1")
libnftables.nft_ctx_new.restype = ctypes.c_void_p
libnftables.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
libnftables.nft_ctx_get_error_buffer.restype = ctypes.c_char_p


def create_nft_context(flags: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p(libnftables.nft_ctx_new(0))
    libnftables.nft_ctx_buffer_output(context)
    libnftables.nft_ctx_buffer_error(context)
    libnftables.nft_ctx_output_set_flags(context, flags)
    return context


text_context, json_context = create_nft_context(0), create_nft_context(NFT_OUTPUT_JSON)


def run_nft(commands: str, context: ctypes.c_void_p = text_context) -> str:
    status = libnftables.nft_run_cmd_from_buffer(context, commands.encode())
    error = libnftables.nft_ctx_get_error_buffer(context).decode()
    if status:
        raise OSError(error.strip().partition("\n")[0] or "nft failed")
    return str(libnftables.nft_ctx_get_output_buffer(context).decode())


def send_message(request_id: int, kind: str, value: Any) -> None:
    with output_lock:
        sys.stdout.buffer.write(encode_frame(request_id, [kind, value]))
        sys.stdout.buffer.flush()


def query_host(verb: str, *arguments: Any) -> Any:
    query_id = next(query_ids)
    replies = pending_queries[query_id] = SimpleQueue()
    send_message(subscription_id, "event", [query_id, verb, arguments])
    result, error = replies.get()
    if error:
        raise OSError(error)
    return result


def query_ip(*arguments: str) -> Any:
    return json.loads(subprocess.check_output(["ip", "-json", "-details", *arguments]))


def configure_network(resolver_address: str) -> dict[str, Any]:
    # The sandbox shares this file, which starts as a copy of the host's.
    with open("/etc/resolv.conf", "w") as file:
        file.write(f"nameserver {resolver_address}\n")
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((resolver_address, 53))
    for _ in range(RESOLVER_THREAD_COUNT):
        threading.Thread(target=relay_dns_queries, args=(server,), daemon=True).start()
    routes = query_ip("route", "show", "table", "all")
    interfaces = [
        {
            "device": link["ifname"],
            "mac": link.get("address", ""),
            "addresses": [f"{it['local']}/{it['prefixlen']}" for it in link["addr_info"]],
            "gateways": [route["gateway"] for route in routes if "gateway" in route],
            "is_tap": link.get("linkinfo", {}).get("info_kind") == "tun",
        }
        for link in query_ip("address")
        # Some kernels add tunnel devices to every namespace. The sandbox cannot bring them up.
        if link["ifname"] != "lo" and "UP" in link["flags"]
    ]
    # An older podman's bridge changes its MAC address when other containers start or stop.
    # With the kernel's default timers, targets would then be unreachable for up to 40 seconds.
    commands = "".join(
        f"ntable change name {table} dev {interface['device']} {NEIGHBOUR_TIMERS}\n"
        for interface in interfaces
        for table in ("arp_cache", "ndisc_cache")
        if not interface["is_tap"]
    )
    subprocess.run(["ip", "-force", "-batch", "-"], input=commands.encode(), capture_output=True)
    with open("/proc/self/uid_map") as file:
        is_rootless = file.read().split() != ["0", "0", "4294967295"]
    return {"interfaces": interfaces, "is_rootless": is_rootless}


def relay_dns_queries(server: socket.socket) -> None:
    while True:
        with suppress(OSError):
            query, client = server.recvfrom(512)
            server.sendto(bytes.fromhex(query_host("answer_dns_query", query.hex())), client)


def collect_blocked() -> list[Any]:
    """Each [address] and [address, port] that was blocked since the last call."""
    blocked = []
    for table in ("inet", "netdev"):
        for name in ("ip_hosts", "ip_ports", "ip6_hosts", "ip6_ports"):
            listing = json.loads(run_nft(f"list set {table} codriver {name}", json_context))
            if elements := listing["nftables"][-1]["set"].get("elem"):
                run_nft(f"flush set {table} codriver {name}")
                blocked += [[it] if isinstance(it, str) else it["concat"] for it in elements]
    return blocked


def start_package_proxy(address: str) -> Any:
    """The proxy is loaded only when `packages` is in scope, because its imports are slow."""
    from codriver.containers.firewall.package_proxy import start_proxy

    return start_proxy(address, query_host)


def handle_request(request_id: int, verb: str, *arguments: Any) -> None:
    global subscription_id
    handlers = (configure_network, run_nft, collect_blocked, start_package_proxy)
    if verb == "quit":
        os._exit(0)
    elif verb == "subscribe":
        subscription_id = request_id
    elif verb == "reply":
        pending_queries.pop(request_id).put(list(arguments))
    elif handler := next((it for it in handlers if it.__name__ == verb), None):
        try:
            send_message(request_id, "result", handler(*arguments))
        except Exception as error:
            send_message(request_id, "error", str(error) or repr(error))


def main() -> None:
    decoder = FrameDecoder()
    send_message(SCREEN_ID, "ready", None)
    while chunk := os.read(0, CHUNK_BYTES):
        for frame in decoder.feed(chunk):
            handle_request(frame.request_id, *json.loads(frame.message))
    os._exit(0)
