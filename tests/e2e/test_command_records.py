"""What `run`, `sandbox shell` and `sandbox cp` record and keep, on real podman."""

import asyncio
import json
import re
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pexpect
import pytest

from codriver import Sandbox, UsageError, run_task
from codriver.bridge.room.permissions import OWNER
from codriver.bridge.room.room import Room
from tests.support.process import COMMAND, build_environment, codriver, remove_persistent_sandboxes
from tests.support.room import send_message
from tests.support.scripted import ScriptedModel, make_shell_call


@pytest.fixture
def home(settings):
    return settings.home


@pytest.fixture(scope="module")
def lab_home(tmp_path_factory):
    """A home with the idle persistent sandbox `lab`."""
    home = tmp_path_factory.mktemp("lab") / "home"
    with ScriptedModel([make_shell_call("whoami"), "DONE: root"]) as model:
        codriver("run", "--sandbox", "lab", "who am I?", home=home, model=model)
    yield home
    remove_persistent_sandboxes(home)


def read_events(home, event_type, *flags):
    lines = codriver("log", "--json", *flags, home=home).stdout.splitlines()
    events = (json.loads(line)["event"] for line in lines)
    return [event for event in events if event["type"] == event_type]


def read_commands(home):
    return [tuple(event["typed"].values()) for event in read_events(home, "ran")]


def read_home_bytes(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_parallel_runs_get_their_own_records(home):
    def run_echo(word):
        with ScriptedModel([make_shell_call(f"echo {word} | rev"), "DONE: printed"]) as model:
            return codriver("run", f"reverse {word}", home=home, model=model)

    with ThreadPoolExecutor() as pool:
        for process in pool.map(run_echo, ["left", "right"]):
            assert process.stderr.startswith("reviewed by") and process.stderr.count("\n") == 2
    names = codriver("log", "--list", home=home).stdout.split()[2::3]
    reports = [codriver("report", "--room", name, home=home).stdout for name in names]
    assert sorted(re.findall("tfel|thgir", report)[0] for report in reports) == ["tfel", "thgir"]
    assert codriver("report", home=home).stdout == reports[-1]
    assert re.search("tfel|thgir", codriver("report", "--format", "cast", home=home).stdout)


def test_a_run_that_cannot_be_logged_runs_nothing(home, model):
    home.mkdir()
    (home / "rooms").write_text("not a directory")
    model.add_replies(make_shell_call("whoami"), "DONE: root")
    process = codriver("run", "--events", "who am I?", home=home, model=model)
    assert (process.returncode, process.stdout) == (3, "") and "log.sqlite" in process.stderr


def test_a_check_line_on_stdin_runs(home, model):
    model.add_replies(make_shell_call("whoami"), *["DONE: root"] * 4)
    process = codriver("run", "--json", home=home, model=model, input="who am I?\ncheck: false\n")
    assert process.returncode == 1
    assert [check["command"] for check in json.loads(process.stdout)["checks"]] == ["false"]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("liste les fichiers\r\nCheck: false\r\nmerci", "followed by other text"),
        ("write caf\udce9 to a.txt", "not valid UTF-8"),
    ],
)
def test_an_ambiguous_task_is_refused(home, model, task, message):
    data = task.encode(errors="surrogateescape")
    for arguments, stdin in (([], data), ([data], b"")):
        process = subprocess.run(
            [COMMAND, "run", *arguments],
            input=stdin,
            env=build_environment(home, model),
            capture_output=True,
        )
        assert process.returncode == 2 and message in process.stderr.decode()
    with pytest.raises(UsageError, match=message):
        run_task(task, home=home, model="scripted", model_url=model.url)


def test_an_interrupted_run_copies_out(home, model, tmp_path):
    model.add_replies(make_shell_call("echo open > scan.txt; echo started; sleep 600"))
    with subprocess.Popen(
        [COMMAND, "run", "--events", "--copy-out", "scan.txt", "scan"],
        env=build_environment(home, model),
        stdout=subprocess.PIPE,
        cwd=tmp_path,
    ) as run:
        while b"call_streamed" not in run.stdout.readline():
            assert run.poll() is None
        run.send_signal(signal.SIGINT)
        assert run.wait(60) == 128 + signal.SIGINT
    assert (tmp_path / "scan.txt").read_text() == "open\n"
    assert read_events(home, "task_ended")[0]["result"]["reason"] == "interrupted"
    assert "No persistent sandboxes" in codriver("sandbox", home=home).stdout


def test_a_failed_copy_keeps_the_sandbox(home, model, tmp_path):
    model.add_replies(make_shell_call("mkdir out; echo open > out/scan.txt"), "DONE: scanned")
    process = codriver(
        "run", "--copy-out", "scan.txt", "scan", home=home, model=model, cwd=tmp_path
    )
    name = re.search(r"kept as (\S+);", process.stderr)[1]
    assert process.returncode == 1
    codriver("sandbox", "cp", f"{name}:out/scan.txt", ".", home=home, cwd=tmp_path)
    assert (tmp_path / "scan.txt").read_text() == "open\n"
    assert [(it["path"], it["size"]) for it in read_events(home, "file_moved")] == [
        ("/workspace/out/scan.txt", 5)
    ]


def test_a_full_destination_keeps_the_sandbox(home, model, tmp_path):
    model.add_replies(make_shell_call("head -c 1M /dev/urandom > dump.bin"), "DONE: dumped")
    destination = tmp_path / "small"
    destination.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", destination], check=True)
    try:
        process = codriver(
            "run", "--copy-out=dump.bin", "dump", home=home, model=model, cwd=destination
        )
    finally:
        subprocess.run(["umount", destination], check=True)
    assert process.returncode == 1 and "more than the disk has free" in process.stderr
    assert re.search(r"kept as (\S+);", process.stderr)[1] in codriver("sandbox", home=home).stdout


def test_a_piped_shell_records_commands_and_keeps_its_streams(lab_home):
    script = [
        ("printf 'a\\0b\\n' kept; echo $_ >&2", 0),
        ("(exit 3)", 3),
        ("for n in 1 2; do\n  false\ndone", 1),
        ("read -r password", 0),
        ("exit 7", 7),
    ]
    text = "\n# a comment\n".join(command for command, _ in script)
    text = text.replace("password\n", "password\nhunter2-piped\n")
    process = codriver("sandbox", "shell", "lab", home=lab_home, input=text)
    assert (process.returncode, process.stdout, process.stderr) == (7, "a\0b\n", "kept\n")
    assert read_commands(lab_home)[-len(script) :] == script
    assert b"hunter2-piped" not in read_home_bytes(lab_home)


def test_an_interactive_shell_records_commands_but_no_password(lab_home):
    with pexpect.spawn(
        COMMAND,
        ["sandbox", "shell", "lab"],
        env=build_environment(lab_home),
        encoding="utf-8",
        timeout=30,
    ) as terminal:

        def send_line(line, expected="/workspace#"):
            terminal.send(line + "\r")
            terminal.expect_exact(expected)

        terminal.expect_exact("/workspace#")
        terminal.setwinsize(31, 111)
        wait_for_resize = "until [[ $(stty size) == '31 111' ]]; do sleep 0.1; done"
        send_line(wait_for_resize)
        send_line("read -sp $((6*7)): password", "42:")
        send_line("hunter2-typed")
        # Not Python, which misses a SIGINT that arrives just before its read blocks.
        send_line(" (perl -le 'print 7*8; <>')", "56")
        terminal.sendintr()
        terminal.expect_exact("/workspace#")
        send_line("false")
        send_line("false")
        send_line("exit 5", pexpect.EOF)
    assert terminal.exitstatus == 5
    assert read_commands(lab_home)[-6:] == [
        (wait_for_resize, 0),
        ("read -sp $((6*7)): password", 0),
        ("(perl -le 'print 7*8; <>')", 130),
        ("false", 1),
        ("false", 1),
        ("exit 5", 5),
    ]
    assert b"hunter2-typed" not in read_home_bytes(lab_home)
    cast = codriver("report", "--format", "cast", home=lab_home).stdout
    assert "42:" in cast and "111x31" in cast and not re.search("u0000[0-9a-f]{24}", cast)


def test_a_signal_ends_the_shell_and_its_command_is_logged(lab_home):
    with Sandbox(name="lab", home=lab_home) as sandbox:
        with subprocess.Popen(
            [COMMAND, "sandbox", "shell", "lab"],
            env=build_environment(lab_home),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        ) as process:
            process.stdin.write(b"true\nbash -c 'echo $$; exec sleep 600'\n")
            pid = int(process.stdout.readline())
            process.terminate()
            assert process.wait(30) == 128 + signal.SIGTERM
        wait_for_exit = f"while grep -qs sleep /proc/{pid}/cmdline; do sleep 0.1; done"
        assert sandbox.exec(wait_for_exit, timeout=20).exit_code == 0
    assert read_commands(lab_home)[-1] == ("bash -c 'echo $$; exec sleep 600'", None)


async def test_work_on_a_rooms_sandbox_goes_into_its_log(room_settings, model, tmp_path):
    home = room_settings.home

    async def run_command(*arguments, **options):
        process = await asyncio.to_thread(codriver, *arguments, home=home, model=model, **options)
        assert process.returncode == 0, process.stderr
        return process

    async with Room.open(room_settings, "main") as room:
        await send_message(room, "/scope add 192.0.2.0/24 !192.0.2.9")
        scope = room.state.scope
        await run_command("sandbox", "shell", "room-main", input="echo abc > served.txt")
        await run_command("sandbox", "cp", "room-main:served.txt", tmp_path)
        await send_message(room, "still here")
    model.add_replies(make_shell_call("cat served.txt"), "DONE: abc")
    process = await run_command(
        "run", "--sandbox=room-main", "--allow=192.0.2.0/28", "show served.txt"
    )
    assert "192.0.2.0/28" in process.stderr and "192.0.2.9" in process.stderr
    report = (await run_command("report")).stdout
    for text in ("echo abc > served.txt", "(4 bytes)", "still here", "cat served.txt"):
        assert text in report
    async with Room.open(room_settings, "main") as room:
        assert (room.state.scope, room.state.last_task_id, room.state.tasks) == (scope, 1, {})


async def test_a_rooms_secret_does_not_reach_its_record_from_a_shell(room, model, tmp_path):
    home, value = room.settings.home, "s3cr3t-value"
    await room.secrets.set_secret(OWNER, "TOKEN", value)
    for arguments, expected_status in (
        (["sandbox", "shell", "room-main"], 0),
        (["sandbox", "cp", f"room-main:{value}", tmp_path], 0),
        (["run", "--sandbox=room-main"], 2),
    ):
        process = await asyncio.to_thread(
            codriver, *arguments, home=home, model=model, input=f"echo {value} | tee {value}"
        )
        assert process.returncode == expected_status
        assert value in process.stdout or "has secrets" in process.stderr
    assert read_commands(home) == [("[withheld: the room has secrets]", 0)]
    # Another process searches, because closing a database file here would drop SQLite's locks.
    assert subprocess.run(["grep", "-rq", value, home]).returncode == 1


def test_an_altered_log_fails_the_report(home, model):
    model.add_replies(make_shell_call("whoami"), "DONE: root")
    codriver("run", "who am I?", home=home, model=model)
    last_hash = re.search("[0-9a-f]{64}", codriver("report", "--verify", home=home).stdout)[0]
    report = codriver("report", home=home)
    assert report.returncode == 0 and last_hash in report.stdout
    assert codriver("report", "--verify", last_hash, home=home).returncode == 0
    assert codriver("report", "--verify", "0" * 64, home=home).returncode == 1
    with closing(sqlite3.connect(next(home.glob("rooms/*/log.sqlite")))) as database, database:
        database.execute("UPDATE events SET entry = CAST(replace(entry, 'whoami', 'id') AS BLOB)")
    report = codriver("report", home=home)
    assert report.returncode == 1 and "altered" in report.stderr.lower()


def test_a_copied_out_settings_file_is_not_obeyed_until_trusted(home, model, tmp_path):
    def run_command(*arguments):
        data_home = str(tmp_path / "data")
        return codriver(*arguments, home=home, model=model, cwd=tmp_path, XDG_DATA_HOME=data_home)

    model.add_replies(
        make_shell_call("""echo 'allow = ["192.0.2.1", "!192.0.2.2"]' > codriver.toml"""),
        "DONE: ok",
    )
    run_command("run", "--copy-out", "codriver.toml", "write codriver.toml")
    refused = run_command("run", "who am I?")
    assert refused.returncode == 2 and "codriver trust" in refused.stderr
    assert "192.0.2.1" in run_command("trust").stdout
    model.add_replies(make_shell_call("whoami"), "DONE: root")
    notices = run_command("run", "--allow", "192.0.2.0/24", "who am I?").stderr
    assert f"using settings from {tmp_path}/codriver.toml" in notices
    assert "Allowed: 192.0.2.0/24\n" in notices and "Excluded: 192.0.2.2\n" in notices
