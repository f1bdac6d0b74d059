"""The HTTP and WebSocket API, against a real sandbox."""

import asyncio
import json
import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from codriver.bridge.adapters.web.operations import OPERATIONS
from codriver.bridge.adapters.web.server import open_web_server
from codriver.bridge.room import limits
from codriver.bridge.room.events import Said
from codriver.bridge.room.permissions import OWNER
from codriver.errors import UsageError
from tests.support import web_room
from tests.support.scripted import make_shell_call
from tests.support.web import connect_member

model, module_room, room = web_room.model, web_room.module_room, web_room.room


@pytest.fixture
async def owner(room):
    async with connect_member(room.issue_owner_link()) as client:
        yield client


def get_socket_url(room):
    return room.base_url.replace("http", "ws", 1) + "api/socket"


async def test_a_guest_can_do_nothing_privileged(room, model, owner):
    model.add_replies(make_shell_call("touch approved-by-guest"))
    await owner.send_message("/grant ai ask do it")
    await owner.wait_for_event("approval_asked")
    async with connect_member(await owner.invite_member("guest")) as guest:
        before = room.state.seq
        for line in (
            *("/grant ai", "/grant guest", "/revoke ai", "/ai !x", "/approve", "/reject", "/stop"),
            *("/drive", "/release", "/undo", "/scope add 192.0.2.1", "/sbx reset", "/report"),
            *("/invite friend", "/uninvite owner"),
        ):
            assert (await guest.send_message(line))["text"].startswith("Refused: only the owner"), (
                line
            )
        for method in ("GET", "PUT"):
            response = await guest.http.request(method, "api/file?path=x", content=b"x")
            assert response.status_code == 403
        assert room.state.seq == before

        await owner.send_message("/drive")
        size = room.sandbox.terminal.size
        await guest.send_keys("touch typed-by-guest\r")
        await guest.send_frame(type="resize", rows=5, cols=20)
        await guest.wait_until(lambda: len(guest.refusals) == 2)
        await owner.send_keys("echo $((6*7))nd\r")
        await guest.wait_for_screen_text("42nd")
        assert room.sandbox.terminal.size == size
        assert "by-guest" not in (await room.sandbox.exec("ls")).output


async def test_operations_refuse_a_guest(room, owner):
    arguments_by_names = {
        "submit_task steer_task answer_question add_note": {"text": "x"},
        "stop_task stop_answers continue_task approve_call reject_call undo_change": {},
        "acquire_control release_control prompt_for_redaction": {},
        "invite_member save_snapshot load_snapshot drop_snapshot": {"name": "x"},
        "prompt_for_secret remove_secret": {"name": "KEY"},
        "add_scope_targets remove_scope_targets": {"targets": ["192.0.2.1"]},
        "remove_note": {"number": 1},
        "set_ai_mode": {"mode": "auto"},
        "set_granted": {"member": "caller", "granted": True},
        "uninvite_member": {"member": "caller"},
        "close_terminal": {"terminal": "main"},
        "build_report": {"format": "md"},
    }
    calls = {name: body for names, body in arguments_by_names.items() for name in names.split()}
    assert OPERATIONS.keys() - calls.keys() == {"ask_question"}
    async with connect_member(await owner.invite_member("caller")) as guest:
        expected_seq = room.state.seq
        for name, body in calls.items():
            room.members._buckets.clear()
            response = await guest.http.post(f"api/operations/{name}", json=body)
            assert response.status_code == 403, name
        assert room.state.seq == expected_seq


@pytest.mark.parametrize(
    ("name", "body", "status_code", "message"),
    [
        ("issue_owner_link", {}, 404, "Unknown operation"),
        ("set_ai_mode", {"mode": "on"}, 400, "$.mode"),
        ("stop_task", {"task": 1}, 400, "unknown field `task`"),
        ("continue_task", {"task_id": 10**30}, 400, "$.task_id"),
        ("uninvite_member", {"member": {"id": "x", "name": "x"}}, 400, "$.member"),
        ("submit_task", {"text": "x", "checks": ["x" * 8000]}, 403, "at most 8000"),
        ("ask_question", {"text": " "}, 403, "empty"),
    ],
)
async def test_operations_reject_invalid_arguments(owner, name, body, status_code, message):
    response = await owner.http.post(f"api/operations/{name}", json=body)
    assert (response.status_code, message in response.text) == (status_code, True), response.text


async def test_watching_an_unknown_terminal_is_refused(owner):
    await owner.send_frame(type="watch", terminal="missing")
    await owner.wait_until(lambda: owner.refusals)
    assert "No terminal has that name" in owner.refusals[0]


async def test_api_requires_a_token(room):
    async with httpx.AsyncClient(base_url=room.base_url, trust_env=False) as http:
        page = await http.get("")
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        for path in ("status", "progress", "history", "file?path=x"):
            assert (await http.get(f"api/{path}")).status_code == 401
        invalid = {"Authorization": "Bearer invalid"}
        assert (await http.post("api/say", json={"text": "x"}, headers=invalid)).status_code == 401


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ('{"type": "hello", "token": "invalid"}', 4401),
        ('{"type": "watch"}', 4400),
        ('{"type": "hello", "token": "x", "after": -1}', 4400),
        ('{"x":' + "[" * 50_000, 4400),
        (b"\xff", 4400),
        ("x" * 200_000, 1009),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_first_frame_closes_the_socket(room, frame, code):
    async with connect(get_socket_url(room), proxy=None) as socket:
        with pytest.raises(ConnectionClosed) as closed:
            await socket.send(frame)
            await socket.recv()
    # For an oversized frame, the connection may close before the close frame is read.
    assert (closed.value.rcvd.code if closed.value.rcvd else 1009) == code


async def test_foreign_origin_and_host_are_rejected(room, owner):
    for header in ({"Origin": "http://127.0.0.1:1"}, {"Host": "rebound.example"}):
        assert (await owner.http.get("api/status", headers=header)).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        await connect(get_socket_url(room), origin="https://other.example", proxy=None)


async def test_revoking_an_invitation_closes_its_sockets(room, owner):
    link = await owner.invite_member("leaver")
    async with connect_member(link) as first, connect_member(link) as second:
        await owner.send_message("/uninvite leaver")
        for client in (first, second):
            await client.wait_until(lambda client=client: client.closed)
            assert client.socket.close_code == 4401
        assert (await first.http.get("api/history")).status_code == 401
    stored = b"".join(path.read_bytes() for path in room.settings.home.glob("rooms/*/log*"))
    assert b"leaver" in stored and link.split("#")[1].encode() not in stored


async def test_reconnect_has_no_gap_or_duplicate(room):
    async def record_messages():
        for number in range(600):
            room.event_log.record_event(Said(OWNER, str(number)))
            await asyncio.sleep(0.001)

    link, start, received_seqs = room.issue_owner_link(), room.state.seq, []
    writer_task = asyncio.create_task(record_messages())
    while len(received_seqs) < 600:
        async with connect_member(
            link, after=received_seqs[-1] if received_seqs else start
        ) as client:
            await client.wait_for_event("said")
            assert client.welcome["page"] is None
            received_seqs += [entry["seq"] for entry in client.entries]
    await writer_task
    assert received_seqs == list(range(start + 1, start + 601))


async def test_files_round_trip_as_attachments(room, owner):
    data = b"<script>alert(1)</script>" + bytes(range(256))
    query = {"path": 'a "é".html'}
    assert (await owner.http.put("api/file", params=query, content=data)).is_success
    response = await owner.http.get("api/file", params=query)
    assert response.content == data
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert response.headers["Content-Disposition"].startswith("attachment;")
    for path, status in (("../etc/passwd", 403), ("absent", 400), ("a\0b", 400), ("", 400)):
        assert (await owner.http.get("api/file", params={"path": path})).status_code == status


async def test_limits_and_bad_requests_are_refused_clearly(room, owner, monkeypatch):
    async def generate_chunks():
        for _ in range(3):
            yield b"x" * (1 << 20)

    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1 << 20)
    response = await owner.http.put("api/file?path=big", content=generate_chunks())
    assert (response.status_code, response.text) == (413, limits.FILE_TOO_LARGE)
    assert "8000 characters" in (await owner.send_message("x" * 8001))["text"]
    for body, status in ((b"x" * 200_000, 413), (b"{", 400), (b'{"text":"\xff"}', 400)):
        assert (await owner.http.post("api/say", content=body)).status_code == status
    for query in ("limit=0", "limit=5000", "before=x"):
        assert (await owner.http.get(f"api/history?{query}")).status_code == 400
    replies = await asyncio.gather(*(owner.send_message("hello") for _ in range(60)))
    assert any("Too fast" in reply["text"] for reply in replies)


async def test_stalled_client_blocks_no_other(room, model, owner):
    async with connect(get_socket_url(room), proxy=None, max_size=None) as stalled:
        await stalled.send(
            json.dumps({"type": "hello", "token": room.issue_owner_link().split("#")[1]})
        )
        await stalled.send(json.dumps({"type": "watch"}))
        stalled.transport.pause_reading()
        # More than the kernel will buffer for it.
        for _ in range(200):
            room.event_log.record_event(Said(OWNER, "x" * 80_000))
        model.add_replies(make_shell_call("seq 300000; echo the$((1))end"), "DONE: counted")
        await owner.send_message("/grant ai count")
        assert (await owner.wait_for_event("task_ended"))["result"]["steps"][0]["exit_code"] == 0
        await owner.wait_for_screen_text("the1end")
        stalled.transport.abort()
    for _ in range(200):
        room.event_log.record_event(Said(OWNER, "short"))


async def test_the_documented_script_gives_a_task_and_follows_it(room, model, owner):
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    script = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    model.add_replies(make_shell_call("echo $((6*7))"), "DONE: 42")
    await owner.send_message("/grant ai")
    process = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-c", script, "multiply six by seven"],
        env=os.environ | {"CODRIVER_LINK": room.issue_owner_link()},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (0, "exit=0\n42\ndone: 42\n"), process.stderr


async def test_server_accepts_tls_connections(room, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    settings, base = replace(room.settings, tls_cert=cert, tls_key=key), room.base_url
    with pytest.raises(UsageError, match="PEM"):
        async with open_web_server([room], settings):
            pass
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=room"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    try:
        async with open_web_server([room], settings):
            ssl_context, origin = (ssl.create_default_context(cafile=cert), room.base_url[:-1])
            assert origin.startswith("https://")
            async with connect(
                get_socket_url(room), ssl=ssl_context, origin=origin, proxy=None
            ) as socket:
                await socket.send(
                    json.dumps({"type": "hello", "token": room.issue_owner_link().split("#")[1]})
                )
                assert json.loads(await socket.recv())["member"]["owner"]
    finally:
        room.base_url = base
