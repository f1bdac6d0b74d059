"""The adapter code that needs no chat server."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge.adapters import connector
from codriver.bridge.adapters.event_filter import (
    EventFilter,
    convert_command_prefixes,
    truncate_lines,
    wrap_lines,
)
from codriver.bridge.adapters.factory import create_connectors
from codriver.bridge.adapters.matrix.content import build_edit, truncate_text
from codriver.bridge.config import Settings
from codriver.bridge.harness.events import CallStarted
from codriver.bridge.harness.result import Result
from codriver.bridge.room.events import Entry, TaskEnded
from codriver.bridge.room.state import RoomState
from codriver.errors import ServiceError, UsageError
from tests.support.servers import reserve_port

seeded = settings(derandomize=True, max_examples=60, deadline=None)
IRC = {"server": f"127.0.0.1:{reserve_port()}", "channel": "#a", "owner": "alice"}


@seeded
@given(st.text(st.characters(codec="utf-8", exclude_characters="\n")), st.integers(7, 40))
def test_split_lines_fit_and_lose_nothing(line, width):
    chunks = wrap_lines(line, width)
    assert all(len(chunk.encode()) <= width for chunk in chunks)
    assert "".join(chunks[:1] + [chunk[1:] for chunk in chunks[1:]]) == line


@seeded
@given(st.text('😀<"\\\né', min_size=1, max_size=9), st.integers(1, 3000))
def test_an_encrypted_edit_fits_a_matrix_event(unit, times):
    assert len(json.dumps(build_edit("$" * 44, truncate_text(unit * times, 80)))) * 4 / 3 < 60_000


def test_truncation_keeps_both_ends_and_counts_the_rest():
    first, note, last = truncate_lines(list("abcdef"), 3)
    assert (first, last) == ("a", "f") and note.startswith("[4 lines are NOT shown")


def test_stale_progress_is_dropped_and_the_verdict_says_so():
    event_filter, call = (
        EventFilter(RoomState(), "irc"),
        CallStarted("run_shell", {"command": "ls"}),
    )
    ended = TaskEnded(Result(outcome="done", reason="done", summary="listed", iteration_budget=8))
    assert event_filter.format_for_channel(Entry(1, time.time(), 1, call)) == "$ ls"
    assert event_filter.format_for_channel(Entry(2, time.time() - 3600, 1, call)) is None
    assert "Not every step was shown" in event_filter.format_for_channel(Entry(3, 0, 1, ended))


def test_only_unquoted_commands_change_prefix():
    assert convert_command_prefixes("│ cat /report\n/approve 1, not /reporter or /scope/x") == (
        "│ cat /report\n!approve 1, not /reporter or /scope/x"
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Bot: stop", ("stop", "")),
        ("bot, !ai !scan", ("ai", "!scan")),
        ("bot: !scan it", ("ai", "!scan it")),
        ("bot: why so?", ("ai", "why so?")),
        ("bot: AI!scan\nit", ("ai", "!scan\nit")),
        ("bottle: stop", None),
    ],
)
def test_addressing_the_bot(line, expected):
    assert connector.parse_addressed_command(line, "bot") == expected


@pytest.mark.parametrize(
    ("tables", "remediation"),
    [
        ((IRC, IRC | {"channel": "#b"}), "its own `room`"),
        ((IRC, IRC | {"room": "other"}), "its own `channel`"),
        ((IRC | {"chanel": "#a"},), "did you mean `channel`"),
        ((IRC | {"nick": "a\r\nQUIT"},), "one word"),
        ((IRC | {"password_env": "NOT_SET_HERE"},), "set NOT_SET_HERE"),
    ],
)
def test_wrong_tables_name_the_remediation(tables, remediation):
    with pytest.raises(UsageError, match=remediation):
        create_connectors(Settings(adapter_tables={"irc": tables}))


async def test_connection_attempts_back_off_exponentially(room, monkeypatch, caplog):
    monkeypatch.setattr(connector, "MIN_RETRY_SECONDS", 0.01)
    with pytest.raises(ServiceError, match="Connection refused. Check the address"):
        await create_connectors(Settings(adapter_tables={"irc": (IRC,)}))[0].run(room)
    delays = [line.split()[-2] for line in caplog.messages]
    assert delays == ["0.01", "0.02", "0.04", "0.08"]
