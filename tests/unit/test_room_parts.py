import asyncio
import os
import sqlite3
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge import token_bucket
from codriver.bridge.adapters.terminal.pipe import read_messages
from codriver.bridge.harness.events import CallFinished, ModelSaid, ModelStreamed
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.task import Task, parse_task
from codriver.bridge.room import events as e
from codriver.bridge.room import terminal_recording
from codriver.bridge.room.commands import COMMANDS, parse_command
from codriver.bridge.room.event_log import MAX_BACKLOG, EventLog
from codriver.bridge.room.event_store import EventStore, StoreError
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.screen_buffer import ENTER_FULL_SCREEN, RESET, TAIL_BYTES, ScreenBuffer
from codriver.bridge.views.text import QUOTE, format_entry
from codriver.errors import UsageError

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
tokens = st.sampled_from(["/", "!", "ai", "grant", " ", "\n", "\r\n", "check:", " -- ", "\x1b"])
lines = st.lists(tokens | st.text(max_size=5), max_size=12).map("".join)


@pytest.mark.parametrize(
    ("line", "parsed"),
    [
        ("/grant ai", ("grant", "ai")),
        ("  !GRANT   ai  Task ", ("grant", "ai  Task")),
        ("/ai!list it", ("ai", "!list it")),
        ("/etc/passwd is readable", None),
        ("!weather Oslo", None),
        ("! stop that", None),
        ("say /stop", None),
    ],
)
def test_commands_are_distinguished_from_chat(line, parsed):
    assert parse_command(line) == parsed


@pytest.mark.parametrize(
    ("text", "split"),
    [
        ("do it\r\n\r\n Check: test -s a\r\ncheck: true\n", ("do it", ["test -s a", "true"])),
        ("do it -- check: ls -- a", ("do it", ["ls -- a"])),
        ("do it, then check: is it up?", ("do it, then check: is it up?", [])),
        ("check: is it up?", ("check: is it up?", [])),
    ],
)
def test_only_last_lines_are_checks(text, split):
    assert parse_task(text) == Task(split[0], tuple(split[1]))


@seeded
@given(lines)
def test_parsing_returns_only_substrings_of_the_line(line):
    name, rest = parse_command(line) or ("", "")
    assert name in line.lower() and rest in line
    try:
        task = parse_task(rest)
    except UsageError:
        return
    assert all(check and check in line for check in task.checks)
    assert task.text


@seeded
@given(st.sampled_from(COMMANDS), st.sampled_from(["/", "/ ", "!"]), lines, st.randoms())
def test_case_spaces_and_prefix_do_not_change_a_command(command, prefix, rest, rng):
    word = "".join(rng.choice([letter, letter.upper()]) for letter in command.name)
    before, gap = (rng.choice([" ", "\t ", "\r\n"]) for _ in "ab")
    assert parse_command(before + prefix + word + gap + rest) == (command.name, rest.strip())


async def test_check_lines_in_a_script_join_their_task():
    read_fd, write_fd = os.pipe()
    with open(read_fd) as script:
        os.write(write_fd, b"hello\ncheck: talk\n\n/AI !go\n")
        lines_out = read_messages(script)
        assert [await anext(lines_out), await anext(lines_out)] == ["hello\n", "check: talk\n"]
        asyncio.get_running_loop().call_soon(os.write, write_fd, b"\n Check: true\n/ai !next\n")
        assert await anext(lines_out) == "/AI !go\n\n Check: true\n"
        # The script is still open, and a task does not wait for its end.
        assert await anext(lines_out) == "/ai !next\n"
        os.close(write_fd)
        assert [message async for message in lines_out] == []


@seeded
@given(lines)
def test_untrusted_text_cannot_spoof_a_room_line(text):
    lines_out = format_entry(e.Entry(1, 0, 1, ModelSaid(text))).splitlines()
    output = format_entry(
        e.Entry(1, 0, 1, CallFinished(Step("run_shell", {}, 3, text)))
    ).splitlines()
    assert all(line.startswith(QUOTE) for line in lines_out[1:] + output[:-1])
    assert output[-1] == "exit=3"
    assert "\x1b" not in "".join(lines_out + output)


async def test_a_slow_follower_gets_each_entry_once(tmp_path):
    event_log = EventLog(EventStore(tmp_path, "main"))
    follower = event_log.follow_entries(0)
    first = asyncio.ensure_future(anext(follower))
    await asyncio.sleep(0)
    for number in range(2 * MAX_BACKLOG):
        event_log.record_event(e.Said(OWNER, str(number)))
        event_log.record_event(ModelStreamed("x"))
    seqs = [(await first).seq]
    while seqs[-1] != 2 * MAX_BACKLOG:
        seqs.append((await anext(follower)).seq)
    assert [seq for seq in seqs if seq] == list(range(1, 2 * MAX_BACKLOG + 1))
    assert EventLog(EventStore(tmp_path, "main")).state == event_log.state


async def test_a_slow_viewer_is_reset_to_the_current_screen():
    redraws = []
    screen = ScreenBuffer(lambda: redraws.append(True))
    screen.append_output(b"one")
    viewer = screen.follow_output()
    assert await anext(viewer) == RESET + b"one"
    screen.append_output(ENTER_FULL_SCREEN)
    assert await anext(viewer) == ENTER_FULL_SCREEN
    screen.append_output(b"line\n" * TAIL_BYTES + b"end")
    caught_up = await anext(viewer)
    assert caught_up.startswith(RESET + ENTER_FULL_SCREEN + b"line\n")
    assert caught_up.endswith(b"end") and len(caught_up) < TAIL_BYTES + 20
    assert redraws, "a full-screen program must be asked to draw what the tail has lost"


def test_the_recording_rotates_and_retains_the_newest_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(terminal_recording, "MAX_FILE_BYTES", 100)
    EventStore(tmp_path, "main").close()
    for start in (0, 500):
        writer = terminal_recording.TerminalRecording(tmp_path, "main")
        for number in range(start, start + 500):
            writer.write_frame("o", b"%d" % number)
        writer.close()
    numbers = [int(data) for _, _, data in terminal_recording.read_recording(tmp_path, "main")]
    assert numbers[0] > 0 and numbers == list(range(numbers[0], 1000))


def test_a_newer_format_is_refused_untouched(tmp_path):
    store = EventStore(tmp_path, "main")
    store.close()
    database = sqlite3.connect(store.path)
    database.execute("PRAGMA user_version = 99")
    database.close()
    before = store.path.read_bytes()
    with pytest.raises(StoreError, match="Upgrade codriver"):
        EventStore(tmp_path, "main")
    assert store.path.read_bytes() == before


def test_a_token_bucket_allows_a_burst_and_then_its_rate(monkeypatch):
    now = 0
    monkeypatch.setattr(token_bucket, "time", SimpleNamespace(monotonic=lambda: now))
    bucket = token_bucket.TokenBucket(capacity=2, tokens_per_second=4)
    assert [bucket.try_take_token() for _ in range(4)] == [True, True, False, False]
    now = 0.25
    assert [bucket.try_take_token() for _ in range(2)] == [True, False]
    now = 100
    assert [bucket.reserve_tokens(), bucket.reserve_tokens(3)] == [0, 0.5]
