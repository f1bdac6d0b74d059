"""The real `codriver chat`, under SIGKILL, resource exhaustion and a full disk."""

import random
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from codriver.bridge.room import events as e
from codriver.bridge.room.event_store import read_entries
from codriver.sandbox.backends.registry import create_backend
from tests.support.crashing import ChatProcess, audit_recovery, run_until_killed
from tests.support.process import (
    COMMAND,
    build_environment,
    codriver,
    remove_persistent_sandboxes,
)
from tests.support.scripted import make_shell_call
from tests.support.waiting import wait_until

TASK_ENDED = r"^task \d+ \S+ (verified|done|unconfirmed|stopped) "


@pytest.fixture
def home(settings):
    return settings.home


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], check=True)
    yield disk
    try:
        (disk / "filler").unlink(missing_ok=True)
        remove_persistent_sandboxes(disk / "home")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def list_events(home, kind):
    return [it.event for it in read_entries(home, "main") if isinstance(it.event, kind)]


def list_containers(label):
    argv = ["podman", "ps", "-aq", f"--filter=label={label}"]
    return subprocess.run(argv, capture_output=True, text=True, check=True).stdout.split()


def count_refused_forks(container_name):
    """Reads the container's cgroup from the host, since no process can start inside it."""
    argv = ["podman", "inspect", "--format={{.State.Pid}}", container_name]
    cgroup = Path(f"/proc/{int(subprocess.check_output(argv))}/root/sys/fs/cgroup")
    paths = [cgroup / "pids.events", cgroup / "pids/pids.events"]
    return int(next(path for path in paths if path.exists()).read_text().split()[1])


def test_kills_at_random_points_lose_nothing_and_repeat_nothing(home, model):
    rng = random.Random(1)
    phases = ["tasks", "start", "approvals", "undo"]
    printed = [
        run_until_killed(home, model, run_index, phase, rng)
        for run_index, phase in enumerate(phases)
    ]
    counts, faults = audit_recovery(home, model, printed)
    assert faults == []
    assert counts["tasks interrupted"] and counts["commands run"] > 6


def test_a_kill_stops_the_task_and_a_restart_cleans_up(home, model):
    model.add_replies(make_shell_call("echo begun >> log; sleep 9000"))
    argv = [COMMAND, "run", "--events", "wait"]
    with subprocess.Popen(argv, env=build_environment(home, model), stdout=subprocess.PIPE) as run:
        assert any(b"call_started" in line for line in run.stdout)
        run.kill()
    assert list_containers(f"io.codriver.owner={run.pid}")

    model.add_replies(
        make_shell_call("echo begun >> log; sleep 9000 &"), make_shell_call("sleep 9001")
    )
    with ChatProcess(home, model) as chat:
        chat.send_lines("/grant ai wait")
        chat.wait_for_line("sleep 9001")
        second = codriver("chat", home=home, model=model)
        assert second.returncode == 2 and "already serving" in second.stderr
    assert not list_containers(f"io.codriver.owner={run.pid}")

    model.add_replies(make_shell_call("cat log; ps -eo comm"), "DONE: looked")
    assert codriver("chat", home=home, model=model, input="/ai !look\n").returncode == 0
    killed, inspected = (event.result for event in list_events(home, e.TaskEnded))
    assert (killed.outcome, killed.reason) == ("stopped", "interrupted")
    assert [step.exit_code for step in killed.steps] == [0, None]
    assert (
        inspected.steps[0].output.count("begun") == 1 and "sleep" not in inspected.steps[0].output
    )


async def test_the_room_responds_after_memory_and_pid_exhaustion(settings, home, model):
    # With 256m the fork bomb runs out of memory before it reaches the pid limit.
    with ChatProcess(home, model, "--memory", "1g") as chat:
        # Neither command runs unless the kernel enforces the limits.
        limits = (
            "cat /sys/fs/cgroup/{,pids/}pids.max /sys/fs/cgroup/memory{.max,/*y.limit_in_bytes}"
        )
        model.add_replies(
            make_shell_call(f"{limits} 2>/dev/null | xargs echo limits"), "BLOCKED: enough"
        )
        chat.send_lines("/grant ai look")
        assert chat.wait_for_line("│ limits").split()[2:] == ["1024", str(1 << 30)]
        chat.wait_for_line(TASK_ENDED)

        model.replies.clear()
        model.add_replies(
            make_shell_call("tail /dev/zero"),
            make_shell_call("f() { f | f & }; f; read -rt 9000 <> <(:)"),
        )
        chat.send_lines("/ai !misbehave")
        chat.wait_for_line("exit=137")
        chat.wait_for_line(r"^\$ f\(\)")
        container_name = create_backend(settings.build_sandbox_spec("room-main")).name
        await wait_until(lambda: count_refused_forks(container_name), "the pid limit to be reached")
        chat.send_lines("/status")
        chat.wait_for_line("scripted")
        chat.send_lines("/stop")
        assert "stopped" in chat.wait_for_line(TASK_ENDED)

        model.add_replies(
            make_shell_call("echo processes $(ls -d /proc/[0-9]* | wc -l)"), "DONE: counted"
        )
        chat.send_lines("/ai !count")
        assert int(chat.wait_for_line("│ processes").split()[-1]) < 20


def test_a_full_disk_gives_a_clear_error_and_harms_nothing(small_disk, model):
    home = small_disk / "home"
    model.add_replies(make_shell_call("echo mine > note"), "DONE: wrote note")
    with ChatProcess(home, model) as chat:
        chat.send_lines("/grant ai write", "/sbx save kept")
        chat.wait_for_line("saved the snapshot")
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(12 << 20))
        model.add_replies(make_shell_call("rm note"), "DONE: removed")
        chat.send_lines("/ai !remove the note")
        chat.wait_for_line("disk is full")
    again = codriver("chat", home=home, model=model, input="hello\n" * 50)
    assert "disk" in again.stdout + again.stderr and "Traceback" not in again.stderr

    (small_disk / "filler").unlink()
    model.replies.clear()
    model.add_replies(make_shell_call("cat note"), "DONE: read")
    after = codriver("chat", home=home, model=model, input="/ai !read\n/sbx list\n")
    assert "│ mine" in after.stdout and "Snapshots:\n  kept, 20" in after.stdout
    assert [event.name for event in list_events(home, e.Saved)] == ["kept"]


def test_a_newer_log_is_refused_and_unchanged(home, model):
    path = home / "rooms/main/log.sqlite"
    path.parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as log:
        log.executescript("CREATE TABLE future (x); PRAGMA user_version = 99")
    before = path.read_bytes()
    for command in ("chat", "log", "report"):
        result = codriver(command, home=home, model=model)
        assert result.returncode == 3 and "format 99" in result.stderr
        assert "Traceback" not in result.stderr
    assert path.read_bytes() == before
