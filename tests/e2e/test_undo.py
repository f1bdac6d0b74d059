"""/undo and /report through the real `codriver chat`."""

import json

from codriver.bridge.harness.events import CallFinished
from codriver.bridge.room.event_store import read_entries
from tests.support.crashing import ChatProcess
from tests.support.process import codriver
from tests.support.scripted import make_shell_call

CREATE_FILES = "mkdir -p loot/empty; head -c 99999 /dev/urandom > loot/a; chmod 751 loot/a; cd loot"
LIST_FILES = (
    "find /workspace /etc/passwd /etc/motd -printf '%p %m %U %T@\\n' | sort; "
    "md5sum /workspace/loot/a /etc/passwd"
)


def test_undo_restores_a_wiped_workspace_and_etc_even_after_a_kill(settings, model):
    home = settings.home
    wipe = "rm -rf /workspace/* /etc/motd; echo x >> /etc/passwd; chmod 600 /etc/passwd; sleep 9000"
    model.add_replies(
        make_shell_call(CREATE_FILES),
        make_shell_call(LIST_FILES),
        "DONE: filled",
        make_shell_call(f"echo wiping; {wipe}"),
    )
    with ChatProcess(home, model) as chat:
        chat.send_lines("/grant ai fill", "/ai !wipe")
        chat.wait_for_line("echo wiping")
        wiped = "until [ $(stat -c %a /etc/passwd) = 600 ]; do sleep 0.05; done; ls /workspace"
        assert codriver("sandbox", "shell", "room-main", home=home, input=wiped).stdout == ""

    model.add_replies(make_shell_call(LIST_FILES), "DONE: looked")
    chat = codriver("chat", home=home, model=model, input="/undo\n/undo force\n/ai !look\n")
    # The `sandbox shell` above ran during the task.
    assert "would also revert what owner (command line) did" in chat.stdout
    undo_output = chat.stdout.partition("undo by owner changed:")[2]
    assert "/workspace/loot/a, /workspace/loot/empty, /etc/motd, /etc/passwd" in undo_output
    events = [entry.event for entry in read_entries(home, "main")]
    _, before, after = (event.step for event in events if isinstance(event, CallFinished))
    assert before.exit_code == 0 and after.output == before.output

    report = json.loads(codriver("report", "--format", "json", home=home).stdout)
    assert [task["outcome"] for task in report["tasks"]] == ["done", "stopped", "done"]
    stored = [path for path in home.rglob("*") if path.is_file()]
    ancestor_chains = [
        [path, *path.parents[: len(path.relative_to(home).parts)]] for path in stored
    ]
    assert all(any(not it.stat().st_mode & 0o077 for it in chain) for chain in ancestor_chains)


def test_checkpoints_are_deleted_with_their_sandbox(settings, model):
    home = settings.home
    model.add_replies(make_shell_call("echo mine > note"), "DONE: wrote note")
    first = codriver("chat", home=home, model=model, input="/grant ai write\n/sbx list\n")
    assert "(after task 1), 20" in first.stdout and "(before task 1)" in first.stdout
    assert codriver("sandbox", "rm", "room-main", home=home).returncode == 2
    assert codriver("sandbox", "rm", "--yes", "room-main", home=home).returncode == 0
    again = codriver("chat", home=home, model=model, input="/undo\n/sbx list\n")
    assert "nothing to undo" in again.stdout + again.stderr and "@" not in again.stdout
