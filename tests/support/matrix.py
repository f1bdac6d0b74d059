"""Synapse on loopback, and a Matrix client to play a user."""

import asyncio
import contextlib
import json
from pathlib import Path

import aiohttp
import httpx
import nio
from nio.crypto.attachments import decrypt_attachment
from nio.store import SqliteMemoryStore

from tests.support.servers import ChatUser, Daemon, reserve_port
from tests.support.waiting import wait_until

PASSWORD = "correct-horse"
PYTHON = Path(__file__).parents[2] / ".venv/synapse/bin/python"
UNLIMITED = {"per_second": 1000, "burst_count": 1000}


class Synapse:
    """It talks to no other server. `strict` keeps its default limit on each user's messages."""

    def __init__(self, directory, strict=False):
        assert PYTHON.exists(), f"install matrix-synapse in {PYTHON.parents[1]}, as ./test does"
        port = reserve_port()
        self.url = f"http://127.0.0.1:{port}"
        listener = {"port": port, "bind_addresses": ["127.0.0.1"], "type": "http"}
        config = {
            "server_name": "test",
            "listeners": [listener | {"resources": [{"names": ["client"]}]}],
            "database": {"name": "sqlite3", "args": {"database": str(directory / "synapse.db")}},
            "media_store_path": str(directory / "media"),
            "signing_key": "ed25519 test " + "A" * 43,
            "macaroon_secret_key": "test",
            "report_stats": False,
            "trusted_key_servers": [],
            "federation_domain_whitelist": [],
            "presence": {"enabled": False},
            "enable_registration": True,
            "enable_registration_without_verification": True,
            "bcrypt_rounds": 4,
            "rc_message": {} if strict else UNLIMITED,
            "rc_registration": UNLIMITED,
            "rc_room_creation": UNLIMITED,
            "rc_login": {"address": UNLIMITED, "account": UNLIMITED},
            "rc_joins": {"local": UNLIMITED},
            "rc_invites": dict.fromkeys(("per_room", "per_user", "per_issuer"), UNLIMITED),
        }
        (directory / "synapse.yaml").write_text(json.dumps(config))
        # -E lets Python keep its bytecode, which makes a restart several times quicker.
        self.daemon = Daemon(
            [PYTHON, "-E", "-m", "synapse.app.homeserver", "-c", directory / "synapse.yaml"],
            directory / "synapse.out",
        )

    async def start(self):
        self.daemon.start()
        await self.daemon.wait_until_ready(lambda: "now listening" in self.daemon.log.read_text())

    async def stop(self):
        self.daemon.stop()

    async def register(self, name):
        """Returns `user_id`, `device_id` and `access_token`."""
        body = {"username": name, "password": PASSWORD, "auth": {"type": "m.login.dummy"}}
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            reply = await http.post(f"{self.url}/_matrix/client/v3/register", json=body)
        return reply.raise_for_status().json()


class MatrixUser(ChatUser):
    """Shows messages as a client does: an edit replaces the text that it points at.

    It joins every room that it is invited to. Those other than `room_id` count as private.
    """

    def __init__(self, server, name, display_name=None):
        super().__init__()
        self.server, self.name, self.display_name = server, name, display_name or name
        self.room_id, self.events, self.files, self._message_indexes = None, [], [], {}

    async def connect(self):
        config = nio.AsyncClientConfig(store=SqliteMemoryStore, max_timeouts=0)
        self.client = nio.AsyncClient(self.server.url, config=config)
        self.client.restore_login(**_select_credentials(await self.server.register(self.name)))
        self.id = self.client.user_id
        await self.client.set_displayname(self.display_name)
        await self.client.keys_upload()
        self.client.add_event_callback(self._record_event, (nio.RoomMessage, nio.RoomEncryptedFile))
        self.client.add_event_callback(self._accept_invitation, nio.InviteMemberEvent)
        self.reading = asyncio.create_task(self._read())
        return self

    async def _read(self):
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                await self.client.sync_forever(30_000, {"room": {"timeline": {"limit": 500}}})
            await asyncio.sleep(0.2)

    async def _accept_invitation(self, room, event):
        if event.state_key == self.id:
            await self.client.join(room.room_id)

    async def _record_event(self, room, event):
        content = event.source["content"]
        shown = self.public if room.room_id == self.room_id else self.private
        self.events.append(event)
        if content["msgtype"] == "m.file":
            self.files.append(await self._download(content))
        if "m.new_content" in content:
            index = self._message_indexes.get(content["m.relates_to"]["event_id"])
            if index is not None:
                shown[index] = content["m.new_content"]["body"]
        else:
            self._message_indexes[event.event_id] = len(shown)
            shown.append(content["body"])

    def clear_messages(self):
        super().clear_messages()
        for seen in (self.events, self.files, self._message_indexes):
            seen.clear()

    async def _download(self, content):
        encryption_info = content.get("file")
        data = (
            await self.client.download(
                encryption_info["url"] if encryption_info else content["url"]
            )
        ).body
        if encryption_info:
            key, digest = encryption_info["key"]["k"], encryption_info["hashes"]["sha256"]
            return decrypt_attachment(data, key, digest, encryption_info["iv"])
        return data

    async def create_room(self, encrypted=True):
        state = [nio.EnableEncryptionBuilder().as_dict()] if encrypted else []
        created = await self.client.room_create(
            preset=nio.RoomPreset.public_chat, initial_state=state
        )
        await self.join_room(created.room_id)
        return created.room_id

    async def join_room(self, room_id):
        self.room_id = room_id
        await self.client.join(room_id)
        await wait_until(lambda: room_id in self.client.rooms, "joining")

    async def wait_for_member(self, user_id):
        """Waits until what this user encrypts can be read by that one."""
        room = self.client.rooms[self.room_id]
        await wait_until(
            lambda: (
                user_id in room.users.keys() - room.invited_users.keys()
                and (not room.encrypted or list(self.client.device_store[user_id]))
            ),
            f"{user_id} to join",
        )

    async def send(self, content):
        sent = await self.client.room_send(
            self.room_id, "m.room.message", content, ignore_unverified_devices=True
        )
        return sent.event_id

    async def send_message(self, text):
        return await self.send({"msgtype": "m.text", "body": text})

    async def close(self):
        self.reading.cancel()
        await asyncio.wait([self.reading])
        await self.client.close()


def _select_credentials(account):
    return {key: account[key] for key in ("user_id", "device_id", "access_token")}
