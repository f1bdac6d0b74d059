"""The HTTP client for a model server: timeouts, size limits and error classification."""

import asyncio
import copy
import json
import re
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit
from weakref import WeakValueDictionary

import httpx
import msgspec

from codriver.bridge.models.api_keys import DEFAULT_KEY_VARIABLE
from codriver.bridge.models.protocol import ContextOverflow, ModelError, ToolsUnsupported
from codriver.bridge.models.server_address import is_loopback, strip_credentials
from codriver.errors import UsageError

CONNECT_TIMEOUT_SECONDS = 10
METADATA_TIMEOUT_SECONDS = 20
# The limit on a whole response, as a multiple of the read timeout.
TOTAL_TIMEOUT_FACTOR = 6
MAX_RESPONSE_BYTES = 32 << 20
CONTEXT_OVERFLOW = re.compile(
    r"(?i)context[ _](length|size|window|limit)|prompt is too long|request too large"
    r"|input token count.*exceeds"
)
# The errors of the call parsers in Groq, Ollama and llama.cpp.
MALFORMED_CALL = re.compile(
    r"(?i)tool_use_failed|XML syntax error|expected element type|pars(e|ing) (XML|tool call)"
    r"|tool call parsing|failed to parse input"
)
# The error types by which a stream reports what would be HTTP 429 or 5xx.
UNAVAILABLE = re.compile(r'overloaded|rate_limit|"(server|api)_error"|"code": ?(429|50[234])')
REMEDIATION = "check --model, --model-url and --model-api"
NO_TOOLS = re.compile(r"(?i)not support tool|support tool use|--jinja|--enable-auto-tool-choice")

Body = dict[str, Any] | AsyncIterable[bytes] | None
T = TypeVar("T")
_request_locks: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()


class TransientError(ModelError):
    """A retry of the same request may succeed."""


class ServerUnavailable(TransientError):
    """The server is overloaded or rate-limited, so a later retry may succeed."""

    def __init__(self, message: str, retry_after_seconds: float = 0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class MalformedCall(TransientError):
    """The server could not parse the tool call that the model generated."""

    def __init__(self, message: str, detail: str) -> None:
        super().__init__(message)
        self.detail = detail


class RequestRejected(ModelError):
    def __init__(self, message: str, status: int, detail: str) -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


class HttpClient:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        timeout: float,
        *,
        query: str = "",
        headers: dict[str, str] | None = None,
        key_variable: str = DEFAULT_KEY_VARIABLE,
    ) -> None:
        try:
            httpx.URL(url)
        except httpx.InvalidURL:
            raise UsageError("--model-url or OLLAMA_HOST names no valid host") from None
        self.url = url
        self.is_loopback = is_loopback(urlsplit(url).hostname or "")
        self._query = f"?{query}" if query else ""
        self._headers = {"content-type": "application/json", **(headers or {})}
        self._key_variable = key_variable
        query_values = [value for name, value in parse_qsl(query) if name != "api-version"]
        self._secrets = list(filter(None, (api_key, urlsplit(url).password, *query_values)))
        self._timeout = timeout
        self._client: httpx.AsyncClient | None = None
        self._has_connected = False

    @property
    def display_url(self) -> str:
        return strip_credentials(self.url)

    @property
    def description(self) -> str:
        return f"the model server at {self.display_url}"

    def derive_client(self, url: str) -> "HttpClient":
        """Return a client for another path on the same server."""
        client = copy.copy(self)
        client.url, client._client = url if urlsplit(url).netloc else self.url, None
        return client

    def get_request_lock(self) -> asyncio.Lock:
        """Return the FIFO lock that all clients of this server share."""
        key = (id(asyncio.get_running_loop()), self.display_url)
        return _request_locks.setdefault(key, asyncio.Lock())

    async def fetch_json(self, path: str, response_type: type[T], body: Body = None) -> T:
        async with self.open_stream(path, body, METADATA_TIMEOUT_SECONDS) as response:
            return self.decode_json(await self.read_body(response), response_type)

    @asynccontextmanager
    async def open_stream(
        self,
        path: str,
        body: Body = None,
        read_timeout: float | None = None,
        has_deadline: bool = True,
        method: str | None = None,
    ) -> AsyncIterator[httpx.Response]:
        """Leaving the block closes the connection, which stops the generation."""
        read_timeout = min(read_timeout or self._timeout, self._timeout)
        try:
            async with (
                # A server that sends a byte now and then must not hold the lock indefinitely.
                asyncio.timeout(TOTAL_TIMEOUT_FACTOR * read_timeout if has_deadline else None),
                self._get_client().stream(
                    method or ("GET" if body is None else "POST"),
                    f"{self.url}/{path}{self._query}",
                    content=json.dumps(body) if isinstance(body, dict) else body,
                    timeout=httpx.Timeout(read_timeout, connect=CONNECT_TIMEOUT_SECONDS),
                ) as response,
            ):
                self._has_connected = True
                if not response.is_success:
                    content, delay = await self.read_body(response), _parse_retry_after(response)
                    raise self.classify_error(content, response.status_code, delay)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            is_network_outage = self._has_connected and not self.is_loopback
            raise (ServerUnavailable if is_network_outage else ModelError)(
                f"cannot reach a model server at {self.display_url} ({self._sanitize_text(error)})"
                "; start it, correct --model-url, or run `codriver setup`"
            ) from None
        except (httpx.TimeoutException, TimeoutError):
            raise ModelError(
                f"{self.description} timed out ({read_timeout:g} s); "
                "check it, use a smaller model, or raise --model-timeout"
            ) from None
        except httpx.HTTPError as error:
            problem = f"closed the connection ({self._sanitize_text(error)})"
            raise self.build_protocol_error(problem) from None

    async def read_body(self, response: httpx.Response) -> bytes:
        return b"".join([chunk async for chunk in self.iter_chunks(response)])

    async def iter_chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        byte_count = 0
        async for chunk in response.aiter_bytes():
            byte_count += len(chunk)
            if byte_count > MAX_RESPONSE_BYTES:
                raise ModelError(
                    f"{self.description} sent more than {MAX_RESPONSE_BYTES >> 20} MB "
                    "in one response; try another model"
                )
            yield chunk

    async def iter_event_data(self, response: httpx.Response) -> AsyncIterator[bytes]:
        """Yield the data of each server-sent event, or the body if `stream` was ignored."""
        if "json" in response.headers.get("content-type", ""):
            yield await self.read_body(response)
            return
        async for line in iter_lines(self.iter_chunks(response)):
            field_name, _, data = line.partition(b":")
            if field_name == b"error":
                raise self.classify_error(data)
            if field_name == b"data" and data:
                yield data.strip()

    def decode_json(self, data: bytes, response_type: type[T]) -> T:
        try:
            value = msgspec.json.decode(data)
            if isinstance(value, dict) and value.get("error"):
                raise self.classify_error(data)
            return msgspec.convert(value, response_type, strict=False)
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            excerpt = self._sanitize_text(data.decode(errors="replace"), 80)
            raise self.build_protocol_error(f"sent an invalid response ({excerpt})") from None

    def build_protocol_error(self, problem: str) -> TransientError:
        return TransientError(f"{self.description} {problem}; see its log, and {REMEDIATION}")

    def classify_error(self, body: bytes, status: int = 0, retry_after: float = 0) -> ModelError:
        """`status` is 0 for an error inside a stream whose HTTP status was a success."""
        text = body.decode(errors="replace")
        detail = self._sanitize_text(_extract_error_message(text))
        message = f"{self.description} said: {detail}" + (f" (HTTP {status})" if status else "")
        # This comes first, because such an error quotes text that the model generated.
        if MALFORMED_CALL.search(text):
            return MalformedCall(f"{message}; try another model", detail)
        if status == 413 or CONTEXT_OVERFLOW.search(text):
            return ContextOverflow(f"{message}; shorten the task or change --context")
        if NO_TOOLS.search(text):
            return ToolsUnsupported(f"{message}; choose a model with tools")
        if status == 402 or "insufficient_quota" in text:
            return ModelError(f"{message}; add credit to the account")
        # On loopback, a 500 is a crash or a template error, which waiting does not resolve.
        is_unavailable = status in (408, 429) or status >= (502 if self.is_loopback else 500)
        if is_unavailable or (status == 0 and UNAVAILABLE.search(text)):
            return ServerUnavailable(f"{message}; try again later", retry_after)
        if status == 0 or status >= 500:
            return TransientError(f"{message}; check its log")
        remediation = {
            401: f"put a valid key in {self._key_variable}",
            403: f"put a key that may use this model in {self._key_variable}",
        }.get(status, REMEDIATION)
        return RequestRejected(f"{message}; {remediation}", status, detail)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.aclose()

    def _get_client(self) -> httpx.AsyncClient:
        if self._client is None:
            # Loading certificates is slow, and http stays http: redirects are not followed.
            verify = self.url.startswith("https:")
            try:
                # With an explicit transport, httpx ignores the proxy variables.
                direct = httpx.AsyncHTTPTransport(verify=verify) if self.is_loopback else None
                self._client = httpx.AsyncClient(
                    headers=self._headers, verify=verify, transport=direct
                )
            except (ImportError, ValueError, OSError, httpx.InvalidURL) as error:
                raise ModelError(
                    f"cannot use the proxy or certificate settings ({type(error).__name__}); "
                    "check HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE"
                ) from None
        return self._client

    def _sanitize_text(self, value: object, max_length: int = 300) -> str:
        """Return one printable line without secrets: servers echo the keys that they reject."""
        text = str(value) or type(value).__name__
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return " ".join("".join(c if c.isprintable() else " " for c in text[:max_length]).split())


async def iter_lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yield non-blank lines. httpx's `aiter_lines` would also split at U+2028 in a string."""
    pending: list[bytes] = []
    async for chunk in chunks:
        *line_ends, remainder = chunk.split(b"\n")
        for line_end in line_ends:
            if line := b"".join([*pending, line_end]).strip():
                yield line
            pending.clear()
        pending.append(remainder)
    if line := b"".join(pending).strip():
        yield line


def _parse_retry_after(response: httpx.Response) -> float:
    value = response.headers.get("retry-after", "")
    return float(value) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value) else 0


def _extract_error_message(body: str) -> Any:
    try:
        error = json.loads(body)
    except (ValueError, RecursionError):
        return body
    if isinstance(error, list) and error:  # Gemini wraps the error in a list.
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error", error)
    if not isinstance(error, dict):
        return error
    # OpenRouter's message is generic, and the upstream provider's is in the metadata.
    metadata = error.get("metadata")
    return (isinstance(metadata, dict) and metadata.get("raw")) or error.get("message", error)
