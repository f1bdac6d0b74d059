"""The web server: routes, security headers and request validation, on one port for all rooms."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route, WebSocketRoute
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from codriver.bridge.adapters.mcp.endpoint import McpEndpoint
from codriver.bridge.adapters.web import address, api, operations, websocket, workbench_api
from codriver.bridge.adapters.web.frames import MAX_FRAME_BYTES
from codriver.bridge.adapters.web.live_output import LiveOutput
from codriver.bridge.config import Settings
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.room import Room
from codriver.errors import CodriverError, ServiceError, UsageError

STATIC_DIRECTORY = Path(__file__).with_name("static")
INDEX_PATH = STATIC_DIRECTORY / "index.html"
INLINE_SCRIPT = INDEX_PATH.read_bytes().split(b"<script>")[1].split(b"</script>")[0]
INLINE_SCRIPT_HASH = base64.b64encode(hashlib.sha256(INLINE_SCRIPT).digest()).decode()
SECURITY_HEADERS = {
    # xterm.js writes its own style elements. A style can load no external URL to leak data.
    "Content-Security-Policy": "default-src 'none'; "
    f"script-src 'self' 'sha256-{INLINE_SCRIPT_HASH}'; connect-src 'self'; "
    "img-src 'self' blob:; style-src 'self' 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@asynccontextmanager
async def open_web_server(rooms: list[Room], settings: Settings) -> AsyncIterator[None]:
    """Serve `rooms` until the context exits, and set each room's `base_url`."""
    with address.create_listener(settings) as listener:
        base_url = address.build_base_url(settings, listener.getsockname()[1])
        live_outputs = {room: LiveOutput(room) for room in rooms}
        mcp_endpoint = McpEndpoint()
        application = _add_security_middleware(
            _build_application(live_outputs, mcp_endpoint), base_url
        )
        server = _Server(_build_config(application, settings))
        for room in rooms:
            room.base_url = base_url
        server_task = asyncio.create_task(server.serve([listener]))
        followers = [asyncio.create_task(output.follow_calls()) for output in live_outputs.values()]
        followers.append(asyncio.create_task(mcp_endpoint.serve_sessions()))
        try:
            yield
        finally:
            for follower in followers:
                follower.cancel()
            server.should_exit = True
            await asyncio.wait([server_task], timeout=0.5)
            # A stalled client would never read its close frame.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await server_task


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers: the CLI command handles signals and closes the room."""
        yield


def _build_config(application: ASGIApp, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        application,
        interface="asgi3",
        lifespan="off",
        log_config=None,
        log_level="error",
        server_header=False,
        proxy_headers=False,
        ws="websockets-sansio",
        ws_max_size=MAX_FRAME_BYTES,
        # Compressing the screen again for every viewer would cost more than it saves.
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=2,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise UsageError(
            f"cannot use {settings.tls_cert} and {settings.tls_key}: {error.strerror}; give a "
            "certificate as --tls-cert and its key as --tls-key, both in PEM form"
        ) from None
    return config


def _build_application(
    live_outputs: dict[Room, LiveOutput], mcp_endpoint: McpEndpoint
) -> Starlette:
    routes = [
        Route("/", lambda _: FileResponse(INDEX_PATH)),
        Mount("/static", StaticFiles(directory=STATIC_DIRECTORY)),
        Route("/api/say", api.post_message, methods=["POST"]),
        Route("/api/masked", api.submit_masked_value, methods=["POST"]),
        Route("/api/operations/{name}", operations.post_operation, methods=["POST"]),
        Route("/api/task", api.get_task_entries),
        Route("/api/output", api.download_output),
        Route("/api/status", api.get_status),
        Route("/api/progress", api.get_progress),
        Route("/api/history", api.get_history),
        Route("/api/file", api.download_file),
        Route("/api/file", api.upload_file, methods=["PUT"]),
        Route("/mcp", mcp_endpoint),
        *workbench_api.ROUTES,
        WebSocketRoute("/api/socket", websocket.handle_connection),
    ]
    errors = (CodriverError, msgspec.DecodeError, UnicodeError, RecursionError, ClientDisconnect)
    handlers = dict.fromkeys(errors, _build_error_response)
    application = Starlette(routes=routes, exception_handlers=handlers)
    application.state.rooms = list(live_outputs)
    application.state.live_outputs = live_outputs
    return application


async def _build_error_response(request: Request, error: Exception) -> Response:
    status = (
        403 if isinstance(error, RefusedError) else 503 if isinstance(error, ServiceError) else 400
    )
    return PlainTextResponse(str(error), status)


def _add_security_middleware(application: ASGIApp, base_url: str) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request_headers = Headers(scope=scope)
        scheme = scope["scheme"].replace("ws", "http")
        error_text = address.find_request_error(
            base_url, scheme, request_headers.get("Host", ""), request_headers.get("Origin")
        )
        responder = PlainTextResponse(error_text, 403) if error_text else application
        await responder(scope, receive, send_with_headers if scope["type"] == "http" else send)

    return handle_request
