"""A home that release 0.1.0 (e43cd11) wrote opens whole.

`format-1/events.jsonl` is that release's own reading of the log. Never regenerate these files.
"""

import json
import tarfile
from pathlib import Path

import msgspec
import pytest

from codriver.bridge.room.event_store import read_entries
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.room import Room
from tests.support.process import codriver
from tests.support.room import send_message

FIXTURE = Path(__file__).with_name("format-1")
TOKENS = json.loads((FIXTURE / "tokens.json").read_text())
STORED_ENTRIES = list(map(json.loads, (FIXTURE / "events.jsonl").read_text().splitlines()))


@pytest.fixture(autouse=True)
def extract_home(settings):
    with tarfile.open(FIXTURE / "home.tar.gz") as archive:
        archive.extractall(settings.home.parent, filter="tar")


def assert_contains(actual, expected):
    """Later releases may add fields, but not change or drop any."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_log_is_complete(home):
    entries = json.loads(msgspec.json.encode(list(read_entries(home, "main"))))
    assert_contains(entries[: len(STORED_ENTRIES)], STORED_ENTRIES)


def test_the_log_reads_without_a_server(settings):
    assert_log_is_complete(settings.home)
    for output_format in ("md", "html", "json", "cast"):
        report = codriver("report", "--format", output_format, home=settings.home)
        assert report.returncode == 0, report.stderr
        assert "echo second" in report.stdout
    assert "rejected request 1: keep the loot" in codriver("log", home=settings.home).stdout


async def test_the_room_opens_with_its_links_scope_approval_and_snapshots(room_settings, model):
    allow = ("192.0.2.0/24", "!192.0.2.9")
    async with Room.open(msgspec.structs.replace(room_settings, allow=allow), "main") as room:
        assert room.authenticate_token(TOKENS["owner"]) == OWNER
        assert room.is_granted(room.authenticate_token(TOKENS["guest"]))
        assert room.authenticate_token(TOKENS["former"]) is None
        assert room.get_cursor("irc:#team") == 7
        status = room.get_status()
        assert set(status.scope) == {*allow, "198.51.100.7:443", "!192.0.2.10"}
        assert (status.ai, status.approval.preview) == ("ask", "echo approved > approved.txt")

        model.add_replies("BLOCKED: the loot stays")
        await send_message(room, "/approve 3")
        await room.event_log.wait_until(lambda: not room.state.tasks)
        await room.wait_until_idle()
        assert await room.sandbox.read_file("approved.txt") == "approved\n"
        messages = json.dumps(model.requests[0]["messages"])
        assert all(text in messages for text in ("tidy up", "keep the loot", "first\\nsecond"))

        await send_message(room, "/sbx load first")
        listing = await room.sandbox.exec("cat notes.txt link; stat -c %a loot/a; ls")
        assert listing.output == "first\n1\n600\nlink\nloot\nnotes.txt\n"
        await send_message(room, "/sbx load second")
        assert await room.sandbox.read_file("notes.txt") == "first\nsecond\n"
    assert_log_is_complete(room_settings.home)
