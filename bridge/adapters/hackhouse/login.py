"""hack-house's login: SRP over HTTP gives a ticket for the socket, and the password a room key."""

import ssl
from base64 import b64decode, b64encode, urlsafe_b64encode
from typing import Any
from urllib.parse import urlencode

import httpx
import srp
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from codriver.errors import UsageError

# The SRP identity of every user: the room has one password.
IDENTITY = "chat"


def derive_room_key(password: str, salt: bytes) -> bytes:
    derived = HKDF(SHA256(), 32, salt, b"cmd-chat-room-key").derive(password.encode())
    return urlsafe_b64encode(derived)


async def log_in(
    address: str, name: str, password: str, tls: ssl.SSLContext | None
) -> tuple[str, bytes]:
    """Return the WebSocket URL, which is valid for one connection, and the room key."""
    srp.rfc5054_enable()
    user = srp.User(IDENTITY, password, hash_alg=srp.SHA256)
    base = f"{'s' if tls else ''}://{address}"
    async with httpx.AsyncClient(
        base_url=f"http{base}", verify=tls or True, trust_env=False, timeout=30
    ) as http:
        public_value = b64encode(user.start_authentication()[1]).decode()
        challenge = await _post_json(http, "/srp/init", username=name, A=public_value)
        proof = user.process_challenge(b64decode(challenge["salt"]), b64decode(challenge["B"]))
        if proof is None:
            raise ConnectionError("the server's challenge is not valid")
        login = {"user_id": challenge["user_id"]}
        verification = await _post_json(
            http, "/srp/verify", **login, username=name, M=b64encode(proof).decode()
        )
    user.verify_session(b64decode(verification["H_AMK"]))
    if not user.authenticated():
        raise UsageError("the server does not know the room's password; check the address")
    ticket = urlencode(login | {"ws_token": verification["ws_token"]})
    return f"ws{base}/ws/chat?{ticket}", derive_room_key(
        password, b64decode(challenge["room_salt"])
    )


async def _post_json(http: httpx.AsyncClient, path: str, **body: str) -> Any:
    response = await http.post(path, json=body)
    if response.status_code == 401:
        raise UsageError("wrong password. A kick changes it; /pw in hack-house shows the new one")
    if response.status_code == 409:
        raise UsageError(f"{response.json()['error']}; choose another --nick, or free a seat")
    if response.status_code == 429:
        raise ConnectionError("the server allows 5 logins a minute from one address")
    if response.status_code != 200:
        raise ConnectionError(f"{path} answers HTTP {response.status_code}")
    return response.json()
