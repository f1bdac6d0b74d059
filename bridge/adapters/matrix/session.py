"""One Matrix device: its login, its keys, and its persistent state."""

import hashlib
import io
import logging
import uuid
from pathlib import Path
from typing import Any

import msgspec
import nio
import vodozemac  # noqa: F401  (without it, nio would silently skip encrypted rooms)

from codriver.bridge.adapters.matrix.options import Options
from codriver.bridge.adapters.options import create_tls_context
from codriver.bridge.room.commands import Attachment
from codriver.errors import UsageError

# nio warns of every event from before this device's login, which it cannot decrypt.
logging.getLogger("nio").setLevel(logging.ERROR)

POLL_MILLISECONDS = 30_000
TIMELINE_EVENTS = 200


class StoredLogin(msgspec.Struct):
    device: str = ""
    token: str = ""
    channel: str = ""
    # The rooms created for private replies.
    private: list[str] = []


class Session:
    def __init__(self, options: Options, directory: Path) -> None:
        self._options = options
        # A token must never be sent to any server but its issuer.
        account = hashlib.sha256(f"{options.homeserver} {options.user}".encode()).hexdigest()
        self._login_file = directory / account[:16] / "login.json"
        self._login_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        content = self._login_file.read_bytes() if self._login_file.exists() else b"{}"
        self.stored = msgspec.json.decode(content, type=StoredLogin)
        self.client = nio.AsyncClient(
            options.homeserver.rstrip("/"),
            options.user,
            store_path=str(self._login_file.parent),
            config=nio.AsyncClientConfig(
                store_sync_tokens=True, max_timeouts=0, max_limit_exceeded=10
            ),
            ssl=create_tls_context(options.certificate),
        )

    def save_login(self) -> None:
        temporary_file = self._login_file.with_suffix(".new")
        temporary_file.write_bytes(msgspec.json.encode(self.stored))
        temporary_file.replace(self._login_file)

    async def log_in(self, password: str) -> None:
        if self.stored.token:
            self.client.access_token = self.stored.token
            identity = await self.client.whoami()
            if getattr(identity, "status_code", None) != "M_UNKNOWN_TOKEN":
                require_success(identity)
                self.client.restore_login(self._options.user, self.stored.device, self.stored.token)
                return
            self.client.access_token = ""
        login = await self.client.login(password, f"codriver ({self._options.room})")
        if getattr(login, "status_code", None) in ("M_FORBIDDEN", "M_USER_DEACTIVATED"):
            raise UsageError(f"{login.message}; check the user and the password")
        self.stored.device, self.stored.token = require_success(login).device_id, login.access_token
        self.save_login()

    async def sync_events(self, *, first: bool = False) -> Any:
        client = self.client
        timeline: dict[str, Any] = {"limit": TIMELINE_EVENTS}
        if first:
            # Synapse caches responses to identical requests; later backlog would then look new.
            timeline = {"limit": 1, "not_types": [str(uuid.uuid4())]}
        sync_filter = {"room": {"timeline": timeline}, "presence": {"types": []}}
        response = await client.sync(
            0 if first else POLL_MILLISECONDS, sync_filter, full_state=first
        )
        require_success(response)
        if client.should_upload_keys:
            require_success(await client.keys_upload())
        if client.should_query_keys:
            await client.keys_query()
        if client.should_claim_keys:
            await client.keys_claim(client.get_users_for_key_claiming())
        await client.send_to_device_messages()
        return response

    async def post_message(
        self, room_id: str, content: dict[str, Any], transaction_id: str | None = None
    ) -> str:
        """Return the event id. The server accepts each `transaction_id` once."""
        sent = await self.client.room_send(
            room_id, "m.room.message", content, transaction_id, ignore_unverified_devices=True
        )
        return str(require_success(sent).event_id)

    async def post_file(
        self, room_id: str, file: Attachment, transaction_id: str | None = None
    ) -> bool:
        """Return False if the server refuses the upload."""
        upload, encryption_info = await self.client.upload(
            io.BytesIO(file.data),
            filename=file.name,
            encrypt=self.client.rooms[room_id].encrypted,
            filesize=len(file.data),
        )
        if isinstance(upload, nio.ErrorResponse):
            return False
        url = {"url": upload.content_uri}
        content = {"msgtype": "m.file", "body": file.name, "info": {"size": len(file.data)}}
        location = {"file": encryption_info | url} if encryption_info else url
        await self.post_message(room_id, content | location | {"m.mentions": {}}, transaction_id)
        return True


def require_success(response: Any) -> Any:
    if isinstance(response, nio.ErrorResponse):
        status = response.status_code or getattr(response.transport_response, "status", "")
        raise ConnectionError(f"the homeserver says {status}: {response.message}")
    return response
