"""The web room's `/mcp` route. It imports the SDK on the first authenticated request."""

import asyncio

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from codriver.bridge.adapters.mcp.local_socket import import_transport
from codriver.bridge.adapters.web.api import authenticate_request


class McpEndpoint:
    def __init__(self) -> None:
        self._is_requested = asyncio.Event()
        self._application: asyncio.Future[ASGIApp] = asyncio.Future()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authenticate_request(Request(scope))
        self._is_requested.set()
        application = await asyncio.shield(self._application)
        await application(scope, receive, send)

    async def serve_sessions(self) -> None:
        """Runs until cancelled."""
        await self._is_requested.wait()
        try:
            manager = (await import_transport("http")).create_session_manager()
        except Exception as error:
            self._application.set_exception(error)
            return
        async with manager.run():
            self._application.set_result(manager.handle_request)
            await asyncio.Future()
