"""The server's listening socket and base URL, and the validation of Host and Origin."""

import errno
import ipaddress
import socket
from urllib.parse import urlsplit

from codriver.bridge.config import Settings
from codriver.errors import UsageError


def create_listener(settings: Settings) -> socket.socket:
    """Raise UsageError for an address at which tokens would cross a network unencrypted."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise UsageError("give --tls-cert and --tls-key together")
    if settings.public_url:
        _validate_public_url(settings.public_url)
    elif not settings.tls_cert and not _is_loopback(settings.host):
        raise UsageError(
            f"--host {settings.host} would send links and keystrokes over the network "
            "unencrypted; give --tls-cert and --tls-key, or put an HTTPS proxy in front and give "
            "its address as --public-url"
        )
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UsageError(
                f"port {settings.port} is in use, perhaps by another codriver; stop that program "
                "or give another --port"
            ) from None
        raise UsageError(
            f"cannot listen on {settings.host} port {settings.port}: {error.strerror}; give an "
            "address of this machine as --host, and a --port that you may use"
        ) from None
    # Connections inherit this. Without it a keystroke's echo can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def build_base_url(settings: Settings, port: int) -> str:
    if settings.public_url:
        return settings.public_url.rstrip("/") + "/"
    host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if settings.tls_cert else 'http'}://{host}:{port}/"


def find_request_error(base_url: str, scheme: str, host: str, origin: str | None) -> str | None:
    """Return the reason to reject a request with these Host and Origin headers, or None."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    # DNS rebinding needs a host name, so any IP address is safe. A tunnel may change the port.
    if name not in ("localhost", urlsplit(base_url).hostname) and _parse_ip_address(name) is None:
        return "The Host header does not name this server. Its owner can set --public-url."
    if origin is not None and origin.lower() not in (
        f"{scheme}://{host.lower()}",
        _get_origin(base_url),
    ):
        return "The Origin header names another site; cross-origin requests are refused."
    return None


def _get_origin(url: str) -> str:
    parts = urlsplit(url.lower())
    default_port = ":443" if parts.scheme == "https" else ":80"
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"


def _validate_public_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_local = parts.scheme == "http" and _is_loopback(parts.hostname or "")
        is_well_formed = (
            parts.hostname and parts.port != 0 and not parts.query and not parts.fragment
        )
    except ValueError:
        is_well_formed = False
    if not (is_well_formed and (parts.scheme == "https" or is_local)):
        raise UsageError(
            f"--public-url is {url!r}; give the HTTPS address that members open, such as "
            "https://room.example.org/ (plain HTTP is allowed only for localhost)"
        )


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _parse_ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"
