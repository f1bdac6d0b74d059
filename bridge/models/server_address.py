"""Parses and normalizes the URL of a model server."""

import ipaddress
import os
from urllib.parse import SplitResult, urlsplit

from codriver.errors import UsageError

OLLAMA_PORT = 11434
# A URL may name the endpoint itself, which selects the API.
APIS_BY_ENDPOINT = {
    "/api/chat": "ollama",
    "/chat/completions": "openai-chat",
    "/responses": "openai-responses",
    "/messages": "anthropic",
}


def resolve_server_url(url: str | None = None) -> str:
    """Normalize `url`, or else OLLAMA_HOST, without its query. Accepts all of Ollama's syntax."""
    text = (url or os.environ.get("OLLAMA_HOST", "")).strip().strip("\"'")
    try:
        parts = _split_url(text)
        host = parts.hostname or "127.0.0.1"
        port = parts.port or (None if "://" in text else OLLAMA_PORT)
        host.encode("idna")
        if parts.scheme not in ("http", "https") or parts.fragment:
            raise ValueError
        if " " in text or not text.isprintable():
            raise ValueError
    except ValueError:
        # The message omits the value, which may contain a password.
        raise UsageError(
            f"{'--model-url' if url else 'OLLAMA_HOST'} is not a valid server URL; "
            "give one like http://127.0.0.1:11434 or https://example.org/v1"
        ) from None
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    credentials, separator, _ = parts.netloc.rpartition("@")
    endpoint = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    path = parts.path.rstrip("/")
    return f"{parts.scheme}://{credentials}{separator}{endpoint}{path}"


def split_endpoint(url: str) -> tuple[str, str | None]:
    """Return the base URL, and the API whose endpoint `url` names."""
    for endpoint, api in APIS_BY_ENDPOINT.items():
        if urlsplit(url).path.endswith(endpoint):
            return url.removesuffix(endpoint), api
    return url, None


def resolve_server_host(url: str | None = None) -> str:
    return urlsplit(resolve_server_url(url)).hostname or ""


def strip_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _split_url(text: str) -> SplitResult:
    try:
        return urlsplit(f"http://[{ipaddress.IPv6Address(text)}]")
    except ValueError:
        return urlsplit(text if "://" in text else f"http://{text}")
