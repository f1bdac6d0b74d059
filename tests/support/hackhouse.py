"""A stand-in for hack-house's server, written from its protocol, and a client to play a user.

The client does SRP by hand, and the stand-in with the `srp` library, so each checks the other.
"""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import json
import secrets
import shlex
import ssl
import time
import uuid

import aiohttp
import srp
from aiohttp import web
from cryptography.fernet import Fernet
from srp._pysrp import get_ng

from tests.support.servers import ChatUser, Daemon, create_certificate, is_listening, reserve_port
from tests.support.waiting import wait_until

PASSWORD = "correct-horse"
MAX_FRAME, MAX_USERS, REQUESTS_PER_MINUTE = 262144, 4, 10


def b64(data):
    return base64.b64encode(data).decode()


class FakeServer:
    """Relays frames that it cannot read, with hack-house's limits on seats and logins."""

    def __init__(self, directory, tls=True):
        self.port, self.password, self.cert, self.tls = reserve_port(), PASSWORD, None, None
        if tls:
            # Like hack-house's own, the certificate does not name the address that it is used at.
            self.cert, key = create_certificate(directory, address="127.0.0.9")
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self.tls.load_cert_chain(self.cert, key)

    async def start(self):
        srp.rfc5054_enable()
        self.room_salt = secrets.token_bytes(16)
        self.logins, self.names, self.tokens, self.sockets, self.messages = {}, {}, {}, {}, []
        self.requests = []
        app = web.Application()
        app.router.add_post("/srp/init", self._handle_init)
        app.router.add_post("/srp/verify", self._handle_verify)
        app.router.add_get("/ws/chat", self._handle_chat)
        self.runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, ssl_context=self.tls).start()

    async def stop(self):
        self.sockets.clear()
        await self.runner.cleanup()

    def _enforce_limits(self):
        now = time.monotonic()
        self.requests = [at for at in self.requests if now - at < 60]
        if len(self.requests) >= REQUESTS_PER_MINUTE:
            raise web.HTTPTooManyRequests(text=json.dumps({"error": "Rate limited"}))
        self.requests.append(now)
        if len(self.names) >= MAX_USERS:
            raise web.HTTPConflict(text=json.dumps({"error": "Clergy full"}))

    async def _handle_init(self, request):
        self._enforce_limits()
        body = await request.json()
        if body["username"] in self.names.values():
            return web.json_response({"error": "Username taken"}, status=409)
        salt, key = srp.create_salted_verification_key("chat", self.password, srp.SHA256)
        verifier = srp.Verifier("chat", salt, key, base64.b64decode(body["A"]), srp.SHA256)
        user_id = str(uuid.uuid4())
        self.logins[user_id] = verifier
        salt, challenge = verifier.get_challenge()
        fields = {"B": challenge, "salt": salt, "room_salt": self.room_salt}
        return web.json_response({"user_id": user_id} | {k: b64(v) for k, v in fields.items()})

    async def _handle_verify(self, request):
        self._enforce_limits()
        body = await request.json()
        proof = self.logins.pop(body["user_id"]).verify_session(base64.b64decode(body["M"]))
        if proof is None:
            return web.json_response({"error": "Authentication failed"}, status=401)
        # As in hack-house, this name is not checked against the one given to init.
        self.names[body["user_id"]] = body["username"]
        token = self.tokens[body["user_id"]] = secrets.token_hex()
        return web.json_response({"H_AMK": b64(proof), "ws_token": token})

    async def _handle_chat(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        user_id = request.query["user_id"]
        if self.tokens.pop(user_id, None) != request.query["ws_token"]:
            await socket.close(code=4003)
            return socket
        name = self.names[user_id]
        await socket.send_json(
            {"type": "init", "messages": self.messages, "users": self._list_users()}
        )
        await self._broadcast_frame(type="user_joined", user_id=user_id, username=name)
        self.sockets[user_id] = socket
        await self._broadcast_frame(type="roster", users=self._list_users(), capacity=MAX_USERS)
        try:
            async for frame in socket:
                if frame.data.startswith("{"):
                    await self._kick_user(json.loads(frame.data)["target"], name)
                elif len(frame.data) <= MAX_FRAME:
                    message = {"id": str(uuid.uuid4()), "text": frame.data, "username": name}
                    self.messages = [*self.messages[-999:], message]
                    await self._broadcast_frame(type="message", data=message)
        finally:
            self.sockets.pop(user_id, None)
            self.names.pop(user_id, None)
            await self._broadcast_frame(type="user_left", user_id=user_id)
            await self._broadcast_frame(type="roster", users=self._list_users(), capacity=MAX_USERS)
        return socket

    async def _kick_user(self, target, by):
        self.password, self.messages = secrets.token_urlsafe(9), []
        await self._broadcast_frame(type="kicked", username=target, by=by)
        sockets, names = dict(self.sockets), dict(self.names)
        self.sockets.clear()
        self.names.clear()
        for user_id, socket in sockets.items():
            if names[user_id] != target:
                await socket.send_json({"type": "password_rotated", "password": self.password})
            await socket.close(code=4009)

    def _list_users(self):
        return [{"user_id": user_id, "username": name} for user_id, name in self.names.items()]

    async def _broadcast_frame(self, **frame):
        for socket in list(self.sockets.values()):
            with contextlib.suppress(ConnectionError):
                await socket.send_json(frame)


class RealServer:
    """hack-house's own server. `command` starts it on loopback."""

    def __init__(self, directory, command):
        self.port, self.password = reserve_port(), PASSWORD
        self.cert, key = create_certificate(directory)
        argv = shlex.split(command.format(**vars(self), key=key))
        self.daemon = Daemon(argv, directory / "hackhouse.out")

    async def start(self):
        self.daemon.start()
        await self.daemon.wait_until_ready(lambda: is_listening(self.port))

    async def stop(self):
        self.daemon.stop()


class HackHouseUser(ChatUser):
    """Acts as the stock client does: `/grant` and `/revoke` send an ACL, never a chat line.

    `init_name` is the name given at the first step of the login, if it differs.
    """

    def __init__(self, server, name, init_name=None):
        super().__init__()
        self.server, self.name, self.init_name = server, name, init_name or name
        self.frames, self.users, self.screen = [], [], b""

    async def connect(self):
        self.acl, self.agents = {"owner": "", "drivers": []}, set()
        scheme = "https" if self.server.cert else "http"
        self.http = aiohttp.ClientSession(
            f"{scheme}://127.0.0.1:{self.server.port}", connector=aiohttp.TCPConnector(ssl=False)
        )
        self.socket = await self.http.ws_connect(
            "/ws/chat", params=await self._log_in(), max_msg_size=0
        )
        self.users = [user["username"] for user in (await self.socket.receive_json())["users"]]
        self.reading = asyncio.create_task(self._read())
        return self

    async def _post_json(self, path, **body):
        async with self.http.post(path, json=body, raise_for_status=True) as reply:
            return await reply.json()

    async def _log_in(self):
        def digest(*parts):
            return hashlib.sha256(b"".join(parts)).digest()

        def number(*parts):
            return int.from_bytes(digest(*parts))

        def raw(value, size=None):
            return value.to_bytes(size or (value.bit_length() + 7) // 8)

        password = self.server.password.encode()
        prime, generator = get_ng(srp.NG_2048, None, None)
        secret = secrets.randbits(256)
        client_public = pow(generator, secret, prime)
        init = await self._post_json(
            "/srp/init", username=self.init_name, A=b64(raw(client_public))
        )
        server_public, salt = (
            int.from_bytes(base64.b64decode(init["B"])),
            base64.b64decode(init["salt"]),
        )
        k = number(raw(prime), raw(generator, 256))
        u = number(raw(client_public, 256), raw(server_public, 256))
        x = number(salt, digest(b"chat:", password))
        key = digest(raw(pow(server_public - k * pow(generator, x, prime), secret + u * x, prime)))
        group = raw(number(raw(prime)) ^ number(raw(generator, 256)), 32)
        proof = digest(group, digest(b"chat"), salt, raw(client_public), raw(server_public), key)
        user_id = init["user_id"]
        verify = await self._post_json(
            "/srp/verify", user_id=user_id, username=self.name, M=b64(proof)
        )
        assert verify["H_AMK"] == b64(digest(raw(client_public), proof, key))
        extracted = hmac.digest(base64.b64decode(init["room_salt"]), password, "sha256")
        room_key = hmac.digest(extracted, b"cmd-chat-room-key\x01", "sha256")
        self.fernet = Fernet(base64.urlsafe_b64encode(room_key))
        return {"user_id": user_id, "ws_token": verify["ws_token"]}

    async def _read(self):
        async for frame in self.socket:
            frame = frame.json()
            if frame["type"] == "roster":
                self.users = [user["username"] for user in frame["users"]]
            elif frame["type"] == "password_rotated":
                self.server.password = frame["password"]
            elif frame["type"] == "message":
                self._record_message(self.fernet.decrypt(frame["data"]["text"]).decode())

    def _record_message(self, text):
        if not text.startswith('{"_'):
            self.public.append(text)
            return
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            frame = json.loads(text)
            self.frames.append(frame)
            if text.startswith('{"_perm":'):
                self.acl = frame
            elif text.startswith('{"_ai":'):
                self.agents.add(frame["name"])
            elif text.startswith('{"_sbx":"data"'):
                self.screen += base64.b64decode(frame["b64"])

    async def send(self, text):
        await self.socket.send_str(self.fernet.encrypt(text.encode()).decode())

    async def send_control_frame(self, **frame):
        await self.send(json.dumps(frame, separators=(",", ":")))

    async def send_message(self, text):
        command, _, name = text.partition(" ")
        if command not in ("/grant", "/revoke"):
            await self.send(text)
            return
        await wait_until(lambda: self.acl["owner"] and self.agents, "an ACL")
        # The stock client would stop a member who is not the owner. A changed one need not.
        added = self.agents & set(self.users) if name == "ai" else {name}
        drivers = set(self.acl["drivers"])
        drivers = drivers | added if command == "/grant" else drivers - {name}
        self.acl = self.acl | {"drivers": sorted(drivers)}
        await self.send_control_frame(
            _perm="acl", owner=self.name, drivers=sorted(drivers), sudoers=[]
        )

    async def type(self, keys):
        await self.send_control_frame(_sbx="input", b64=b64(keys))

    async def close(self):
        self.reading.cancel()
        await self.socket.close()
        await self.http.close()
