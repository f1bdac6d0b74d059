"""Lets apt and pip reach the image's configured mirrors, and no other site at their addresses.

Mirrors share addresses with other sites, so their names resolve to this proxy instead. It serves
HTTP GET and HEAD requests itself, and tunnels TLS if the server name is a mirror's.
"""

from __future__ import annotations

import glob
import re
import secrets
import shutil
import socket
import ssl
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

PACKET_MARK = secrets.randbelow(2**32 - 1) + 1
TIMEOUT_SECONDS = 120
SO_ORIGINAL_DST = 80
TLS_HANDSHAKE = b"\x16"
REQUEST_HEADERS = ("Accept", "Cache-Control", "If-Modified-Since", "If-Range", "Range")
PRINT_PIP_URLS = """
from pip._internal.configuration import Configuration
from pip._internal.models.index import PyPI
settings = Configuration(isolated=False)
settings.load()
print(PyPI.simple_url, "https://" + PyPI.file_storage_domain, *dict(settings.items()).values())
"""

query_host: Callable[..., Any]
mirrors: set[tuple[str, int]] = set()


def start_proxy(address: str, query: Callable[..., Any]) -> dict[str, Any]:
    global query_host
    query_host = query
    mirrors.update(map(parse_endpoint, read_mirror_urls()))
    # urllib has no other hook for the sockets that it makes.
    socket.create_connection = connect_upstream  # type: ignore[assignment]
    server = ProxyServer((address, 0), ProxyRequestHandler)
    Thread(target=server.serve_forever, daemon=True).start()
    port = server.socket.getsockname()[1]
    return {"port": port, "mark": PACKET_MARK, "names": sorted({host for host, _ in mirrors})}


def read_mirror_urls() -> list[str]:
    """Read from the sidecar's own copy of the image, which the sandbox cannot edit."""
    paths = glob.glob("/etc/apt/sources.list") + glob.glob("/etc/apt/sources.list.d/*")
    apt = re.sub("#.*", "", "\n".join(Path(path).read_text() for path in paths))
    command = [sys.executable, "-c", PRINT_PIP_URLS]
    pip = subprocess.run(command, capture_output=True, text=True).stdout
    return re.findall(r"https?://[^\s'\",]+", f"{apt}\n{pip}")


def parse_endpoint(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)


def connect_upstream(address: tuple[str, int], *_: Any) -> socket.socket:
    """The host resolves the name, and allows packets with PACKET_MARK to its addresses."""
    for mirror_address in query_host("resolve_mirror", address[0]):
        upstream = socket.socket(socket.AF_INET6 if ":" in mirror_address else socket.AF_INET)
        upstream.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, struct.pack("I", PACKET_MARK))
        upstream.settimeout(10)
        if upstream.connect_ex((mirror_address, address[1])) == 0:
            upstream.settimeout(TIMEOUT_SECONDS)
            return upstream
        upstream.close()
    raise OSError(f"cannot reach {address[0]}")


def parse_server_name(hello: bytes) -> str:
    names: list[str | None] = [None]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    incoming = ssl.MemoryBIO()
    incoming.write(hello)
    with suppress(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return (names[-1] or "").lower()


def copy_stream(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


class ProxyServer(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64


class ProxyRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = TIMEOUT_SECONDS

    def handle(self) -> None:
        with suppress(OSError, ValueError):
            original = self.connection.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
            self.port = int.from_bytes(original[2:4], "big")
            if self.connection.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
                self.tunnel_tls()
            else:
                super().handle()

    def check_host(self, host: str) -> bool:
        if (host, self.port) not in mirrors:
            query_host("record_blocked", host, self.port)
        return (host, self.port) in mirrors

    def tunnel_tls(self) -> None:
        hello = b""
        size = 5
        while len(hello) < size:
            if not (chunk := self.connection.recv(size - len(hello))):
                return
            hello += chunk
            size = 5 + int.from_bytes(hello[3:5], "big") if len(hello) >= 5 else 5
        if self.check_host(host := parse_server_name(hello)):
            with connect_upstream((host, self.port)) as upstream:
                upstream.sendall(hello)
                Thread(target=copy_stream, args=(self.connection, upstream), daemon=True).start()
                copy_stream(upstream, self.connection)

    def do_GET(self) -> None:
        host = parse_endpoint("http://" + self.headers.get("Host", ""))[0]
        if not self.check_host(host) or not self.path.startswith("/"):
            self.send_error(403, "Out of scope: not a package mirror")
            return
        headers = {name: self.headers[name] for name in REQUEST_HEADERS if name in self.headers}
        authority = host if self.port == 80 else f"{host}:{self.port}"
        request = Request(f"http://{authority}{self.path}", headers=headers, method=self.command)
        try:
            # Redirects are followed here: Kali's mirror sends every download to another host.
            response = build_opener(ProxyHandler({})).open(request)
        except HTTPError as error:
            response = error
        except OSError as error:
            self.send_error(502, explain=str(error))
            return
        with response:
            self.send_response_only(response.status)
            for name, value in response.headers.items():
                if name.lower() not in ("connection", "transfer-encoding"):
                    self.send_header(name, value)
            if "Content-Length" not in response.headers:
                self.send_header("Connection", "close")
            self.end_headers()
            shutil.copyfileobj(response, self.wfile)
            # After a truncated download, the client must not wait for the remaining bytes.
            self.close_connection |= bool(response.length)

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        pass
