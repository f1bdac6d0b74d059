"""A web API client that follows docs/api.md. Frames stay plain dicts."""

import asyncio
import json
import re
import ssl
from contextlib import asynccontextmanager, suppress

import httpx
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

LINK = re.compile(r"https?://\S+#[\w-]+")
# Shared, because creating one is slower than connecting.
SSL_CONTEXT = ssl.create_default_context()


def issue_owner_link(room):
    return room.issue_owner_link()


@asynccontextmanager
async def connect_member(link, *, after=None, watch=True):
    base, token = link.split("#")
    headers = {"Authorization": f"Bearer {token}"}
    async with (
        httpx.AsyncClient(
            base_url=base, headers=headers, timeout=60, verify=SSL_CONTEXT, trust_env=False
        ) as http,
        connect(
            "ws" + base[4:] + "api/socket", max_size=None, max_queue=None, proxy=None
        ) as socket,
    ):
        client = Client(http, socket)
        await client.send_frame(type="hello", token=token, after=after)
        client.welcome = json.loads(await socket.recv())
        client.status = client.welcome["status"]
        if watch:
            await client.send_frame(type="watch")
        reader_task = asyncio.create_task(client.read_frames())
        try:
            yield client
        finally:
            reader_task.cancel()


class Client:
    def __init__(self, http, socket):
        self.http, self.socket = http, socket
        self.welcome = self.status = None
        # Received after the welcome frame.
        self.entries, self.refusals, self.screen = [], [], bytearray()
        self.closed = False
        self._frame_received = asyncio.Event()
        self._next_index = 0

    async def send_message(self, text):
        """Returns the reply: text (often empty), refused, file."""
        return (await self.http.post("api/say", json={"text": text})).raise_for_status().json()

    async def invite_member(self, name):
        return LINK.search((await self.send_message(f"/invite {name}"))["text"])[0]

    async def send_keys(self, keys):
        await self.socket.send(keys.encode() if isinstance(keys, str) else keys)

    async def send_frame(self, **frame):
        await self.socket.send(json.dumps(frame))

    def get_events(self, event_type):
        return [entry["event"] for entry in self.entries if entry["event"]["type"] == event_type]

    async def wait_for_event(self, event_type, timeout=60):
        """Return the first event of `event_type` after the one that the last call returned."""

        def find_next_event():
            for index in range(self._next_index, len(self.entries)):
                if self.entries[index]["event"]["type"] == event_type:
                    self._next_index = index + 1
                    return self.entries[index]["event"]
            return None

        return await self.wait_until(find_next_event, timeout)

    async def wait_for_screen_text(self, text, timeout=60):
        await self.wait_until(lambda: text.encode() in self.screen, timeout)

    async def wait_until(self, condition, timeout=60):
        """Evaluate `condition` after each frame. Polling would distort the benchmark's latency."""
        try:
            async with asyncio.timeout(timeout):
                while not (value := condition()):
                    self._frame_received.clear()
                    await self._frame_received.wait()
        except TimeoutError:
            recent = f"{self.entries[-5:]}, {self.refusals}, {bytes(self.screen[-500:])}"
            raise AssertionError(f"timed out after {timeout} s; last frames: {recent}") from None
        return value

    async def read_frames(self):
        with suppress(ConnectionClosed):
            async for data in self.socket:
                if isinstance(data, bytes):
                    self.screen += data
                else:
                    match json.loads(data):
                        case {"type": "happened", "entry": entry}:
                            self.entries.append(entry)
                        case {"type": "changed", "status": status}:
                            self.status = status
                        case {"type": "refusal", "text": text}:
                            self.refusals.append(text)
                self._frame_received.set()
        self.closed = True
        self._frame_received.set()


@asynccontextmanager
async def serve_room(home, model, image, **options):
    """Serve a room on a free port in this process. The caller removes its persistent sandbox."""
    from codriver.bridge.adapters.web.server import open_web_server
    from codriver.bridge.config import Settings
    from codriver.bridge.room.room import Room

    options.setdefault("port", 0)
    settings = Settings(home=home, image=image, model=model.name, model_url=model.url, **options)
    async with Room.open(settings, "main") as room, open_web_server([room], settings):
        yield room
