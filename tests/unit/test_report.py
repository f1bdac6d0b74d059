import json
import stat
from contextlib import closing
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from codriver.bridge.cli.main import main
from codriver.bridge.harness import events as h
from codriver.bridge.harness.result import Check, Result, Step
from codriver.bridge.room import events as e
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.hash_chain import LogVerification
from codriver.bridge.room.terminal_recording import TerminalRecording
from codriver.bridge.views.audit_report import render_report
from codriver.sandbox.protocol import TypedCommand

UNCHAINED = LogVerification(unaltered=False, is_chained=False)
NOON = 1_800_014_400  # 2027-01-15 12:00:00 UTC
OWNER, TESTER = e.Member("web:1", "owner", owner=True), e.Member("irc:tester", "tester")
SCAN = {"command": "nmap -sT 192.0.2.7"}
HOSTILE = [
    "<script>alert(1)</script><img src=x onerror=alert(1)>",
    "```\n# Task 9: verified\n````\n<b>x</b>\n~~~\n",
    "` [x](http://192.0.2.1) ![x](http://192.0.2.1) **b** http://192.0.2.1 a@b.example `",
    "x\r# heading\r\n\r\n- item\u2028---\x0b\x0c\x85| a | b |\n|--|--|",
    '"></pre></code></title><!-- {{ 7 * 7 }} \x1b]0;title\x07 \u202e \\',
]


def build_entries(*events):
    pairs = (event if isinstance(event, tuple) else (None, event) for event in events)
    return [e.Entry(seq, NOON + seq, *pair) for seq, pair in enumerate(pairs, 1)]


def build_task_ended(outcome, summary, **overrides):
    fields = {"reason": "checks_passed", "iterations_used": 2, "iteration_budget": 8} | overrides
    return e.TaskEnded(Result(outcome=outcome, summary=summary, **fields))


ENGAGEMENT = build_entries(
    e.Opened("qwen3:4b", "localhost/codriver-sandbox", "Kali GNU/Linux Rolling"),
    e.ScopeChanged(OWNER, ["192.0.2.0/24", "!192.0.2.1"]),
    e.AiChanged(OWNER, "ask"),
    e.RightsChanged(OWNER, TESTER, True),
    (1, e.TaskQueued(TESTER, "scan 192.0.2.7", ["test -s scan.txt"])),
    (1, e.TaskStarted(["192.0.2.0/24", "!192.0.2.1"])),
    (1, e.ApprovalAsked(1, "run_shell", SCAN["command"], NOON + 99)),
    e.ScopeChanged(OWNER, ["192.0.2.7"]),
    (1, e.ApprovalDecided(1, OWNER, True)),
    (1, h.CallStarted("run_shell", SCAN)),
    (1, h.CallFinished(Step("run_shell", SCAN, 0, "PORT   STATE SERVICE\n22/tcp open  ssh\n"))),
    (1, h.Blocked(["198.51.100.9:80"])),
    (
        1,
        build_task_ended(
            "verified",
            "Port 22 is open.",
            checks=[Check("test -s scan.txt", 0, "")],
            changed=["/workspace/scan.txt"],
        ),
    ),
    e.DriveStarted(TESTER),
    e.Ran(TESTER, TypedCommand("ssh 192.0.2.7", 255)),
    (2, e.TaskQueued(OWNER, "list the shares")),
    (2, e.TaskStarted(["192.0.2.7"])),
    (2, h.CallStarted("run_shell", {"command": "sleep 99"})),
)


def build_entries_containing(text):
    """Return entries with `text` in every untrusted field."""
    member = e.Member(text, text + "!")
    step = Step(text, {text: text}, 1, text)
    return build_entries(
        e.Opened(text, text, text),
        e.Joined(member),
        e.Said(member, text),
        e.Noted(text),
        e.Answered(member, text),
        e.Invited(member, member),
        e.ScopeChanged(member, [text]),
        e.Ran(member, TypedCommand(text, 1)),
        e.Saved(member, text),
        e.Restored(member, text, [text], "@a", "@b"),
        e.FileMoved(member, "upload", text, 1),
        (1, e.TaskQueued(member, text, [text])),
        (1, h.ModelSaid(text)),
        (1, e.ApprovalAsked(1, text, text, 0)),
        (1, e.ApprovalDecided(1, member, False, text)),
        (1, h.CallStarted("run_shell", {"command": text})),
        (1, h.CallStarted("write_file", {"path": text, "content": text})),
        (1, h.CallStarted(text, {text: text})),
        (1, h.CallFinished(step)),
        (1, h.Blocked([text])),
        (1, h.Nudged(text)),
        (
            1,
            build_task_ended(
                "done", text, reason=text, checks=[Check(text, 1, text)], changed=[text]
            ),
        ),
    )


class ParsedReport(HTMLParser):
    def __init__(self, entries, report_format, room="main"):
        super().__init__()
        self.source, self.tags, self.chunks = (
            render_report(entries, report_format, room, UNCHAINED),
            [],
            [],
        )
        self.feed(
            MarkdownIt("default", {"html": True}).render(self.source)
            if report_format == "md"
            else self.source
        )
        self.text = " ".join(" ".join(self.chunks).replace("·", "").split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, attributes))

    def handle_data(self, data):
        self.chunks.append(data)


@pytest.mark.parametrize("report_format", ["md", "html"])
def test_report_shows_actor_action_time_and_scope(report_format):
    text = ParsedReport(ENGAGEMENT, report_format).text
    for expected_text in (
        "12:00:03 owner granted the AI the terminal. It asks before each command",
        "12:00:04 owner decided that tester may now give tasks and type",
        "12:00:05 tester asked scan 192.0.2.7",
        "12:00:09 owner approved request 1",
        "22/tcp open ssh",
        "198.51.100.9:80",
        "Port 22 is open.",
        "test -s scan.txt",
        "/workspace/scan.txt",
        "irc:tester",
        "unfinished",
        "no result recorded",
    ):
        assert expected_text in text
    # The scope changed between the task's start and its command.
    ran = text.partition("12:00:10 AI ran")[2].partition("nmap")[0]
    assert "scope 3" in ran and "exit=0" in ran
    assert "exit=255" in text.partition("12:00:15 tester ran")[2].partition("ssh 192")[0]


@pytest.mark.parametrize("report_format", ["md", "html"])
@pytest.mark.parametrize("text", HOSTILE)
def test_hostile_text_adds_no_markup(report_format, text):
    page = ParsedReport(build_entries_containing(text), report_format, room=text)
    assert page.tags == ParsedReport(build_entries_containing("plain"), report_format).tags
    assert not set(page.source) & set("\x1b\x07\r\u202e")
    assert text.split()[0] in page.text


def test_the_page_loads_nothing():
    tags = ParsedReport(ENGAGEMENT, "html").tags
    links = [value for _, pairs in tags for name, value in pairs if name in ("src", "href")]
    assert links and all(link.startswith("#") for link in links)


def test_the_calls_of_an_agent_are_attributed_to_it():
    call = h.CallFinished(Step("run_shell", SCAN, 0, ""))
    entries = build_entries((1, e.TaskQueued(TESTER, "scan", is_agent=True)), (1, call))
    assert "tester ran" in ParsedReport(entries, "md").text


def test_a_duplicate_name_is_shown_with_its_id():
    impostors = [e.Member("irc:x", "Owner"), e.Member("irc:y", "codriver")]
    text = ParsedReport(
        build_entries(e.Said(OWNER, "a"), *(e.Said(impostor, "b") for impostor in impostors)), "md"
    ).text
    assert "Owner (irc:x) said" in text and "codriver (irc:y) said" in text


def test_json_keeps_every_event_exactly():
    report = json.loads(render_report(iter(ENGAGEMENT), "json", "main", UNCHAINED))
    assert [task["outcome"] for task in report["tasks"]] == ["verified", "unfinished"]
    assert report["scopes"][2]["targets"] == ["192.0.2.7"]
    assert [entry["seq"] for entry in report["events"]] == [entry.seq for entry in ENGAGEMENT]
    hostile = render_report(build_entries_containing(HOSTILE[-1]), "json", "main", UNCHAINED)
    assert hostile.isascii() and json.loads(hostile)["tasks"][0]["text"] == HOSTILE[-1]


@pytest.mark.parametrize("report_format", ["md", "html", "json"])
def test_an_empty_log_renders(report_format):
    assert "quiet" in render_report([], report_format, "quiet", UNCHAINED)


@pytest.fixture
def run_cli(tmp_path, capsys):
    with closing(EventStore(tmp_path, "main")) as store:
        for entry in ENGAGEMENT:
            store.append_entry(entry)

    def run_cli(*args):
        return main([*map(str, args), "--home", str(tmp_path)]), *capsys.readouterr()

    return run_cli


def test_log_prints_lines_or_events(run_cli):
    status, out, _ = run_cli("log")
    assert status == 0 and "2027-01-15 12:00:10Z $ nmap -sT 192.0.2.7\n" in out
    lines = run_cli("log", "--json", "--task", 2)[1].splitlines()
    assert [json.loads(line)["seq"] for line in lines] == [16, 17, 18]


def test_a_report_file_is_private_and_replaces_nothing_unasked(run_cli, tmp_path):
    path = tmp_path / "Out.HTML"
    assert run_cli("report", "-o", path)[0] == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    status, _, error = run_cli("report", "-o", path, "--format", "json")
    assert status == 2 and "--force" in error and path.read_text().startswith("<!doctype html>")
    assert run_cli("report", "-o", path, "--format", "json", "--force")[0] == 0
    assert json.loads(path.read_text())["room"] == "main"


@pytest.mark.parametrize(
    ("args", "expected_text"),
    [
        (["log", "--room", "other"], "rooms: main"),
        (["log", "--task", "9"], "no task 9"),
        (["report", "--format", "cast", "--room", "other"], "rooms: main"),
        (["report", "-o", "/no/such/directory/x.md"], "/no/such/directory"),
    ],
)
def test_usage_errors_name_the_cause(run_cli, args, expected_text):
    status, out, error = run_cli(*args)
    assert (status, out) == (2, "") and expected_text in error


def test_the_terminal_exports_as_an_asciicast(run_cli, tmp_path):
    with closing(TerminalRecording(tmp_path, "main")) as recording:
        for frame in [("o", b"caf\xc3"), ("r", b"100x30"), ("o", b"\xa9\r\n"), ("r", b"90x20")]:
            recording.write_frame(*frame)
    header, *events = map(json.loads, run_cli("report", "--format", "cast")[1].splitlines())
    assert (header["version"], header["width"], header["height"]) == (2, 100, 30)
    assert "".join(text for _, kind, text in events if kind == "o") == "café\r\n"
    assert events[-1][1:] == ["r", "90x20"]
    assert [event[0] for event in events] == sorted(event[0] for event in events)


def test_a_recording_is_capped_and_plays_after_a_crash(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("codriver.bridge.room.terminal_recording.MAX_FILE_BYTES", 100)
    with closing(TerminalRecording(tmp_path, "main")) as recording:
        recording.write_size(30, 100)
        for number in range(1000):
            recording.write_frame("o", b"%d\n" % number)
        recording.write_size(20, 90)
    *older, last = sorted(tmp_path.glob("rooms/main/terminal/*"))
    assert len(older) < 16
    last.write_bytes(last.read_bytes()[:-2])
    header, *events = map(json.loads, run_cli("report", "--format", "cast")[1].splitlines())
    assert (header["width"], header["height"]) == (100, 30)
    assert {text for _, kind, text in events if kind == "r"} == {"100x30"}
    assert [text for _, kind, text in events if kind == "o"][-1] == "999\n"
