"""The log's hash chain, its migration, concurrent writers and redaction, without a sandbox."""

import asyncio
import hmac
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest

from codriver.bridge.harness.events import CallFinished, CallStarted
from codriver.bridge.harness.result import Reason, Result, Step, build_stopped_result
from codriver.bridge.room import events as e
from codriver.bridge.room import terminal_recording
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import (
    FORMAT_1_SCHEMA,
    EventStore,
    StoreError,
    read_entries,
    verify_log,
)
from codriver.bridge.room.hash_chain import HashChain
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.terminal_recording import TerminalRecording, read_recording
from codriver.sandbox.redaction import Redactor

PASSWORD = "hunter2-hunter3"
REDACTOR = Redactor(other_texts={PASSWORD: "[redacted]"})
WRITER_SCRIPT = """
import sys
from pathlib import Path
from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
print(flush=True)
sys.stdin.read()
event_log = EventLog(EventStore(Path(sys.argv[1]), "main"))
for _ in range(30):
    task_id = event_log.record_task(e.TaskQueued(e.Member("test:a", "a"), "task"))
    event_log.record_event(e.TaskStarted([]), task_id)
"""


@pytest.fixture
def event_log(tmp_path):
    with closing(EventStore(tmp_path, "main")) as store:
        event_log = EventLog(store)
        for text in ("one", f"it is {PASSWORD}", "three", "four"):
            event_log.record_event(e.Said(OWNER, text))
        yield event_log


def execute_sql(home, script):
    with closing(sqlite3.connect(home / "rooms/main/log.sqlite")) as database:
        database.executescript(script)


def read_home_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def create_format_1_log(home):
    step = Step("run_shell", {"command": "rm x"}, None, "Rejected.")
    result = Result(
        outcome="stopped", reason=Reason.PERSON, summary="", iteration_budget=1, steps=[step]
    )
    events = [
        e.TaskQueued(OWNER, f"log in with {PASSWORD}"),
        e.ApprovalDecided(1, OWNER, False),
        CallStarted(step.tool, step.arguments),
        CallFinished(step),
        e.TaskEnded(result),
    ]
    path = home / "rooms/main/log.sqlite"
    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(";".join(FORMAT_1_SCHEMA) + "; PRAGMA user_version = 1")
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA secure_delete = OFF")
        for seq, event in enumerate(events, 1):
            entry = msgspec.json.encode(e.Entry(seq, 1.0, 1, event))
            database.execute("INSERT INTO events VALUES (?, 1, ?)", (seq, entry))
        # Leaves the password in free pages.
        database.execute("INSERT INTO side VALUES ('old', ?)", (PASSWORD * 5000,))
        database.execute("DELETE FROM side")
    return path


@pytest.mark.parametrize(
    ("script", "expected_seq"),
    [
        ("UPDATE events SET entry = replace(entry, 'three', 'drei')", 3),
        ("UPDATE events SET entry = 'not JSON' WHERE seq = 1", 1),
        ("UPDATE events SET task = 7 WHERE seq = 2", 2),
        ("DELETE FROM events WHERE seq = 2", 2),
        ("DELETE FROM events WHERE seq = 4; DELETE FROM chain WHERE seq = 4", 4),
        ("DELETE FROM events; DELETE FROM chain", 1),
        ("DROP TABLE chain", 1),
        ("INSERT INTO events SELECT 5, task, entry FROM events WHERE seq = 4", 5),
        ("UPDATE side SET value = 2 WHERE key = 'migrated_count'", 1),
        (
            "".join(
                f"UPDATE {table} SET seq = -seq WHERE seq IN (2, 3);"
                f"UPDATE {table} SET seq = 5 + seq WHERE seq < 0;"
                for table in ("events", "chain")
            ),
            2,
        ),
    ],
)
def test_tampering_is_found(event_log, tmp_path, script, expected_seq):
    assert verify_log(tmp_path, "main").unaltered
    execute_sql(tmp_path, script)
    verification = verify_log(tmp_path, "main")
    assert (verification.unaltered, verification.first_bad_seq) == (False, expected_seq)


def test_appending_does_not_hide_a_truncation(event_log, tmp_path):
    execute_sql(tmp_path, "DELETE FROM events WHERE seq = 4; DELETE FROM chain WHERE seq = 4")
    with closing(EventStore(tmp_path, "main")) as store:
        EventLog(store).record_event(e.Said(OWNER, "later"))
    assert verify_log(tmp_path, "main").first_bad_seq == 4


def test_known_hash_reveals_a_rebuilt_chain(event_log, tmp_path):
    known_hash = verify_log(tmp_path, "main").last_hash
    event_log.record_event(e.Said(OWNER, "five"))
    assert verify_log(tmp_path, "main", known_hash.upper()).known_hash_seq == 4
    execute_sql(tmp_path, "DROP TABLE chain; PRAGMA user_version = 1")
    EventStore(tmp_path, "main").close()
    verification = verify_log(tmp_path, "main", known_hash)
    assert verification.unaltered and verification.known_hash_seq is None


def test_redaction_is_logged_verifiable_and_not_guessable(event_log, tmp_path):
    known_hash = verify_log(tmp_path, "main").last_hash
    query = "SELECT entry, salt, digest FROM events JOIN chain USING (seq) WHERE seq = 2"
    with closing(sqlite3.connect(event_log.store.path)) as database:
        entry, salt, digest = database.execute(query).fetchone()
    assert hmac.digest(salt, b"\n" + entry, "sha256").hex() == digest
    for redactor in (REDACTOR, Redactor(other_texts={"it is": "[redacted]"})):
        event_log.redact_entries(OWNER, redactor, always_log=True)
    event_log.store.purge_deleted_data()

    verification = verify_log(tmp_path, "main", known_hash)
    assert verification.unaltered
    assert (verification.known_hash_seq, verification.redacted_seqs) == (4, [2])
    events = [entry.event for entry in read_entries(tmp_path, "main")]
    assert (events[1].text, events[-1]) == ("[redacted] [redacted]", e.Redacted(OWNER, 1))
    assert PASSWORD not in repr(event_log.state)
    home_bytes = read_home_bytes(tmp_path)
    assert PASSWORD.encode() not in home_bytes and salt not in home_bytes
    execute_sql(tmp_path, "UPDATE events SET entry = replace(entry, '[redacted]', 'x')")
    assert verify_log(tmp_path, "main").first_bad_seq == 2


def test_redaction_does_not_hide_tampering(event_log, tmp_path):
    execute_sql(tmp_path, "UPDATE events SET entry = replace(entry, 'it is', 'it was')")
    event_log.redact_entries(OWNER, REDACTOR, always_log=True)
    assert verify_log(tmp_path, "main").first_bad_seq == 2


def test_redaction_keeps_tags_and_enumerations_decodable(event_log, tmp_path):
    event_log.record_event(e.FileMoved(OWNER, "upload", "/workspace/upload", 1))
    redactor = Redactor(other_texts={"upload": "[redacted]", "file_moved": "[redacted]"})
    event_log.redact_entries(OWNER, redactor, always_log=True)
    expected = e.FileMoved(OWNER, "upload", "/workspace/[redacted]", 1)
    assert list(read_entries(tmp_path, "main"))[-2].event == expected


def test_redaction_keeps_the_reason_of_a_result_decodable(event_log, tmp_path):
    result = build_stopped_result(Reason.PERSON, "a person stopped it", iteration_budget=1)
    event_log.record_event(e.TaskEnded(result), 1)
    event_log.redact_entries(OWNER, Redactor(other_texts={"person": "[redacted]"}), always_log=True)
    stored = list(read_entries(tmp_path, "main"))[-2].event.result
    assert stored.reason == Reason.PERSON and "person" not in stored.summary


def test_format_1_is_read_unchanged_and_migrated_on_first_write(tmp_path):
    path = create_format_1_log(tmp_path)
    original_bytes = path.read_bytes()
    entries = list(read_entries(tmp_path, "main"))
    assert entries[3].event.step.not_run == entries[4].event.result.steps[0].not_run == "rejected"
    assert not verify_log(tmp_path, "main").is_chained
    assert path.read_bytes() == original_bytes

    with closing(EventStore(tmp_path, "main")) as store:
        assert list(store.read_after(0)) == entries
        EventLog(store).redact_entries(OWNER, REDACTOR, always_log=True)
        store.purge_deleted_data()
        assert PASSWORD.encode() not in read_home_bytes(tmp_path)
    verification = verify_log(tmp_path, "main")
    assert verification.unaltered
    assert (verification.migrated_count, verification.last_seq) == (5, 6)


def test_failed_migration_changes_nothing(tmp_path, monkeypatch):
    path = create_format_1_log(tmp_path)
    original_bytes = path.read_bytes()

    def raise_disk_full(*_):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(HashChain, "append_link", raise_disk_full)
    with pytest.raises(StoreError, match="disk is full"):
        EventStore(tmp_path, "main")
    assert path.read_bytes() == original_bytes


def test_parallel_processes_share_one_new_log(tmp_path):
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path]
    writers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)
    ]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait(60) for writer in writers] == [0, 0, 0]
    entries = list(read_entries(tmp_path, "main"))
    assert [entry.seq for entry in entries] == list(range(1, 181))
    task_ids = [entry.task for entry in entries if isinstance(entry.event, e.TaskQueued)]
    assert task_ids == list(range(1, 91))
    assert verify_log(tmp_path, "main").unaltered


async def test_foreign_entries_are_folded_and_followed_in_order(event_log, tmp_path):
    follower = event_log.follow_entries(0)
    with closing(EventStore(tmp_path, "main")) as store:
        foreign_log = EventLog(store)
        foreign_log.record_event(e.AiChanged(OWNER, "ask"))
        seqs = [(await anext(follower)).seq for _ in range(4)]
        next_entry = asyncio.ensure_future(anext(follower))
        await asyncio.sleep(0)
        event_log.record_event(e.Said(OWNER, "six"))
        assert event_log.state.ai == "ask"
        foreign_log.record_event(e.Said(OWNER, "seven"))
    polling = asyncio.create_task(event_log.poll_log())
    async with asyncio.timeout(30):
        seqs += [(await next_entry).seq, (await anext(follower)).seq, (await anext(follower)).seq]
    polling.cancel()
    assert seqs == list(range(1, 8))


def read_output(home):
    return b"".join(data for _, kind, data in read_recording(home, "main") if kind == "o")


def test_recording_is_redacted_across_frames_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(terminal_recording, "MAX_FILE_BYTES", 100)
    monkeypatch.setattr(terminal_recording, "MAX_FILE_COUNT", 1000)
    EventStore(tmp_path, "main").close()
    rng = random.Random(2)
    output = "".join(rng.choices([PASSWORD, "hunt", "." * 40], k=60)).encode() + b"hunter"
    with closing(TerminalRecording(tmp_path, "main")) as writer:
        writer.write_size(24, 80)
        index = 0
        while index < len(output):
            size = rng.randint(1, 9)
            writer.write_frame("o", output[index : index + size])
            index += size
        assert writer.redact_files(REDACTOR)
        assert not writer.redact_files(REDACTOR)
    assert read_output(tmp_path) == output.replace(PASSWORD.encode(), b"[redacted]")


def test_two_recording_writers_lose_nothing_across_a_redaction(tmp_path):
    EventStore(tmp_path, "main").close()
    with (
        closing(TerminalRecording(tmp_path, "main")) as first,
        closing(TerminalRecording(tmp_path, "main")) as second,
    ):
        first.write_frame("o", b"a ")
        second.write_frame("o", f"b {PASSWORD} ".encode())
        first.redact_files(REDACTOR)
        second.write_frame("o", b"c ")
        first.write_frame("o", b"d ")
    assert sorted(read_output(tmp_path).split()) == [b"[redacted]", b"a", b"b", b"c", b"d"]


def test_recording_is_redacted_across_color_escapes(tmp_path):
    EventStore(tmp_path, "main").close()
    with closing(TerminalRecording(tmp_path, "main")) as writer:
        writer.write_frame("o", b"hunter2\x1b[3")
        writer.write_frame("o", b"1m-hun\x1b[mter3\r\n")
        assert writer.redact_files(REDACTOR)
    assert read_output(tmp_path) == b"[redacted]\x1b[31m\x1b[m\r\n"
