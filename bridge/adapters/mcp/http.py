"""MCP over streamable HTTP. Each request acts as the member whose token it carries."""

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from codriver.bridge.adapters.mcp.local_socket import MAX_MESSAGE_BYTES
from codriver.bridge.adapters.mcp.server import Caller, Context, create_server, get_client_name
from codriver.bridge.adapters.web.api import authenticate_request
from codriver.bridge.room.room import AgentSession, Room


def create_session_manager() -> StreamableHTTPSessionManager:
    """The web server has validated Host and Origin."""
    # The protocol has no connection over HTTP, so a member's requests share one session.
    sessions: dict[tuple[Room, str], AgentSession] = {}

    async def identify_caller(context: Context) -> Caller:
        assert context.request
        room, member = authenticate_request(context.request)
        if (room, member.id) not in sessions:
            sessions[room, member.id] = room.open_agent_session(get_client_name(context))
        return Caller(room, member, sessions[room, member.id])

    server = create_server(identify_caller)
    return StreamableHTTPSessionManager(server, max_request_body_size=MAX_MESSAGE_BYTES)
