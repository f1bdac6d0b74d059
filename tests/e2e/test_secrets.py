"""`/secret` and `/redact`, on real podman with a scripted model."""

import asyncio
import base64
import json
from contextlib import closing

from codriver.bridge.harness.events import CallFinished
from codriver.bridge.room import events as e
from codriver.bridge.room.commands import submit_masked_value
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore, verify_log
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.room import Room
from codriver.bridge.room.terminal_recording import export_asciicast, read_recording
from codriver.bridge.views.text import format_entry
from tests.support.room import (
    GUEST,
    command_succeeds,
    expect_refusal,
    get_events,
    send_message,
    wait_for_event,
)
from tests.support.scripted import make_shell_call, make_tool_call

TOKEN = "Zq7-tok3n/Xv91+Lm4Rw"
PRIVATE_KEY = "MIIEvQIBADANBgkq-first\nhkiG9w0BAQEFAASC-second\n"
SHELL_PASSWORD = 'Jx4k it\'s $5 "Wq8z"!'
PASSPHRASE = 'Größe "пароль" 42'


async def submit_value(room, command, value):
    prompt = (await send_message(room, command)).prompt
    return await submit_masked_value(room, OWNER, prompt.id, value)


async def collect_outputs(room):
    """Returns everything that the room stores or shows, by source."""
    home, entries = room.settings.home, room.read_history(None, 10_000)
    outputs = {str(path): path.read_bytes() for path in home.rglob("*") if path.is_file()}
    outputs["recording"] = b"".join(data for _, _, data in read_recording(home, room.name))
    outputs["asciicast"] = "".join(export_asciicast(home, room.name)).encode()
    outputs["screen"] = bytes(await anext(room.follow_screen()))
    outputs["chat"] = "\n".join(format_entry(entry) or "" for entry in entries).encode()
    outputs["state"] = repr(room.state).encode()
    for suffix in ("md", "html", "json"):
        outputs[f"report.{suffix}"] = (await send_message(room, f"/report {suffix}")).file.data
    return outputs


def find_leaks(outputs, *texts):
    return [(name, text) for name in outputs for text in texts if text.encode() in outputs[name]]


async def test_printed_secret_reaches_no_model_request_event_or_file(room, model):
    live_entries, terminal_chunks = [], []

    async def collect_stream(stream, items):
        async for item in stream:
            items.append(item)

    collectors = [
        asyncio.create_task(collect_stream(room.follow_entries(), live_entries)),
        asyncio.create_task(collect_stream(room.follow_screen(), terminal_chunks)),
    ]
    assert not (await submit_value(room, "/secret TOKEN", TOKEN)).refused
    assert not (await submit_value(room, "/secret SSH_KEY", PRIVATE_KEY)).refused
    assert not (await submit_value(room, "/secret db_pass", SHELL_PASSWORD)).refused
    commands = [
        'echo "whole $TOKEN ${#TOKEN}"; echo "$SSH_KEY"; env; printf %s "$TOKEN" | base64',
        'printf "split "; for ((i=0; i<20; i++)); do printf %s "${TOKEN:i:1}"; sleep 0.03; done',
        # Long enough to be truncated, with the value at every possible cut.
        'yes "$TOKEN" | head -n 3000; echo "file $TOKEN" > /dev/shm/token',
        'yes "$TOKEN" | head -n 90000 | tr -d "\\n" > /dev/shm/large; export -p; '
        'printf "%q\\n" "$db_pass"; (set -x; : "$db_pass"); '
        'env | grep --color=always "${TOKEN:4:5}"',
    ]
    model.add_replies(
        *map(make_shell_call, commands), make_tool_call("read_file", path="/dev/shm/token")
    )
    model.add_replies(make_tool_call("read_file", path="/dev/shm/large"))
    model.add_replies(*[f"DONE: it is {TOKEN}"] * 3)
    await send_message(room, f"the token is {TOKEN}")
    await send_message(room, f"/grant ai print the token {TOKEN}")
    await wait_for_event(room, e.TaskEnded)
    model.add_replies("An answer.")
    await send_message(room, f"/ai is {TOKEN} a good token?")
    await wait_for_event(room, e.Answered)
    await room.wait_until_idle()

    step_outputs = [event.step.output for event in get_events(room, CallFinished)]
    assert "whole [secret TOKEN] 20\n[secret SSH_KEY]" in step_outputs[0]
    assert "split [secret TOKEN]" in step_outputs[1]
    assert "file [secret TOKEN]" in step_outputs[4]
    assert "[secret TOKEN]" in step_outputs[5]
    outputs = await collect_outputs(room)
    for collector in collectors:
        collector.cancel()
    outputs["model"] = json.dumps(model.requests + model.warm_ups).encode()
    outputs["live events"] = repr(live_entries).encode()
    outputs["streamed text"] = "".join(
        entry.event.text for entry in live_entries if not entry.seq
    ).encode()
    outputs["live terminal"] = b"".join(terminal_chunks)
    encoded = base64.b64encode(TOKEN.encode()).decode()
    fragments = [TOKEN[:4], "tok3n", TOKEN[-6:], encoded[:12], "Jx4k", "Wq8z", *PRIVATE_KEY.split()]
    assert find_leaks(outputs, *fragments) == []
    for name in ("model", "recording", "chat", "report.json", "streamed text", "live terminal"):
        assert b"[secret TOKEN]" in outputs[name], name
    assert b"The secret TOKEN is in the environment" in outputs["model"]

    await send_message(room, "/secret remove TOKEN")
    model.add_replies(
        make_shell_call('echo "[$TOKEN]"; cat /dev/shm/token'), *["DONE: printed"] * 3
    )
    await send_message(room, "/ai !print it again")
    await wait_for_event(room, e.TaskEnded, 2)
    assert "[]\nfile [secret TOKEN]" in get_events(room, CallFinished)[-1].step.output
    assert find_leaks(await collect_outputs(room), TOKEN) == []


async def test_redact_removes_a_text_from_the_record_and_the_waiting_task(room, model):
    home = room.settings.home
    await send_message(room, f"das Passwort ist {PASSPHRASE}")
    model.add_replies(
        make_shell_call(f"echo '{PASSPHRASE}'"),
        make_shell_call("touch approved"),
        *["DONE: made it"] * 3,
    )
    await send_message(room, f"/grant ai ask log in with {PASSPHRASE}")
    await wait_for_event(room, e.ApprovalAsked)
    await send_message(room, "/approve")
    await wait_for_event(room, e.ApprovalAsked, 2)
    known_hash = verify_log(home, "main").last_hash
    leaking_sources = {name for name, _ in find_leaks(await collect_outputs(room), "пароль")}
    assert leaking_sources >= {"recording", "screen", "chat", "state", "report.md"}

    assert not (await submit_value(room, "/redact", PASSPHRASE)).refused
    assert find_leaks(await collect_outputs(room), "пароль", "Größe") == []
    assert get_events(room, e.Redacted)[0].event_count >= 4
    model.requests.clear()
    await send_message(room, "/approve")
    await wait_for_event(room, e.TaskEnded)
    assert await command_succeeds(room, "test -e approved")
    requests = json.dumps(model.requests, ensure_ascii=False)
    assert "[redacted]" in requests and "пароль" not in requests
    verification = verify_log(home, "main", known_hash)
    assert verification.unaltered and verification.known_hash_seq

    # The waiting command itself holds the value, so it must not run in its rewritten suffix.
    model.replies.clear()
    model.add_replies(make_shell_call(f"touch {TOKEN[:9]}"))
    await send_message(room, "/ai !make the file")
    await wait_for_event(room, e.ApprovalAsked, 3)
    assert not (await submit_value(room, "/secret LATE", TOKEN[:9])).refused
    assert (await wait_for_event(room, e.TaskEnded, 2)).result.outcome == "stopped"
    await room.wait_until_idle()
    assert find_leaks(await collect_outputs(room), TOKEN[:9]) == []
    assert verify_log(home, "main").unaltered


async def test_invalid_input_foreign_writers_and_restart(room_settings):
    async with Room.open(room_settings, "main") as room:
        for command in ("/secret TOKEN", "/secret remove TOKEN", "/redact"):
            assert "only the owner" in await expect_refusal(room, command, GUEST)
        for name in ("PATH", "BASH_ENV", "1X", "A-B", "$(id)", "ÄÖ", f"TOKEN {TOKEN}"):
            assert TOKEN not in await expect_refusal(room, f"/secret {name}")
        for value in ("", "abc", "  abc   ", "nul\0inside", "secret", "x" * 20_000):
            assert (await submit_value(room, "/secret TOKEN", value)).refused
        assert (await submit_value(room, "/redact", OWNER.id)).refused
        assert get_events(room, e.SecretChanged) == get_events(room, e.Redacted) == []

        await submit_value(room, "/secret TOKEN", TOKEN)
        await send_message(room, "/grant ai")
        assert "$NAME" in await expect_refusal(room, f"/ai !clean up -- check: ! grep -r {TOKEN} .")
        with closing(EventStore(room_settings.home, "main")) as store:
            EventLog(store).record_event(e.FileMoved(OWNER, "upload", f"/tmp/{TOKEN}", 1))
        await wait_for_event(room, e.Redacted)
        assert find_leaks(await collect_outputs(room), TOKEN) == []

    async with Room.open(room_settings, "main") as room:
        assert any("/secret NAME: TOKEN" in note.text for note in get_events(room, e.Noted))
        assert (await room.sandbox.run('test -z "$TOKEN"')).exit_code == 0
