"""What /undo reverts, and what a room recovers at start, on real podman."""

import asyncio
import subprocess

import pytest
from msgspec.structs import replace

from codriver.bridge.room import events as e
from codriver.bridge.room.event_store import read_entries
from codriver.bridge.room.room import Room
from codriver.sandbox.session import AsyncSandbox
from codriver.sandbox.snapshots import transfer
from codriver.sandbox.snapshots.chunk_store import ChunkStore
from tests.support.crashing import ChatProcess
from tests.support.process import codriver
from tests.support.room import expect_refusal, send_message
from tests.support.scripted import make_shell_call


async def run_task(room, model, command):
    model.replies.clear()
    model.add_replies(make_shell_call(command), *["DONE: it ran"] * 3)
    await send_message(room, "/grant ai work")
    async with asyncio.timeout(60):
        await room.wait_until_idle()


async def run_command(sandbox, command):
    result = await sandbox.exec(f"set -e\n{command}")
    assert result.exit_code == 0, result.output
    return result.output


def list_events(home, kind):
    return [it.event for it in read_entries(home, "main") if isinstance(it.event, kind)]


def join_notes(home):
    return "\n".join(event.text for event in list_events(home, e.Noted))


async def test_tasks_that_change_nothing_are_not_steps_and_evict_nothing(room, model):
    await run_command(room.sandbox, "echo bytes > loot.txt; echo 1 > ~/.python_history")
    await run_task(room, model, "rm loot.txt")
    read_only = ["ls", "seq 100000", "echo x > tmp; rm tmp", "echo 2 >> ~/.sqlite_history"]
    for command in read_only * 3:
        await run_task(room, model, command)
    await send_message(room, "/undo")
    assert await run_command(room.sandbox, "cat loot.txt") == "bytes\n"

    await run_task(room, model, "rm ~/.python_history")
    await send_message(room, "/undo")
    assert await run_command(room.sandbox, "cat loot.txt ~/.python_history") == "bytes\n1\n"


async def test_a_second_undo_is_named_a_redo_and_evicts_no_task(room, model):
    await run_command(room.sandbox, "echo bytes > loot.txt")
    await run_task(room, model, "rm loot.txt")
    await run_task(room, model, "echo x > other")
    for action in ["undo", "redo"] * 6:
        assert room.get_status().undo_action == action
        await send_message(room, "/undo")
        assert list_events(room.settings.home, e.Restored)[-1].how == action
        assert await run_command(room.sandbox, "ls") == ("other\n" if action == "redo" else "")
    await send_message(room, "/undo 1")
    assert await run_command(room.sandbox, "cat *") == "bytes\n"


async def test_undo_reaches_any_stored_task_and_asks_about_edits_between_tasks(room, model):
    for version in (1, 2):
        await run_task(room, model, f"echo {version} > version")
    await run_command(room.sandbox, "echo mine > manual")
    await run_task(room, model, "echo 3 > version")
    await run_task(room, model, "echo 4 > version")

    await send_message(room, "/undo 3")
    assert await run_command(room.sandbox, "cat *") == "mine\n2\n"
    refusal = await expect_refusal(room, "/undo 2")
    assert "/workspace/manual" in refusal and "/undo 2 force" in refusal
    await send_message(room, "/undo 2 force")
    assert await run_command(room.sandbox, "cat *") == "1\n"
    assert "1, 2, 3, 4" in await expect_refusal(room, "/undo 9")
    actions = [event.how for event in list_events(room.settings.home, e.Restored)]
    assert actions == ["undo task 3", "undo task 2"]


async def test_no_file_locks_the_room(room, model, monkeypatch):
    monkeypatch.setattr(ChunkStore, "get_free_bytes", lambda _: 20 << 20)
    monkeypatch.setattr(transfer, "MAX_LISTING_BYTES", 300_000)
    home, create_large_file = room.settings.home, "yes | head -c 30M > large"
    await run_task(room, model, "truncate -s 1T disk.img")
    await run_task(room, model, create_large_file)
    await run_task(room, model, "echo x > small")
    assert "/undo cannot restore: /workspace/large (too large" in join_notes(home)
    await send_message(room, "/undo")
    assert await run_command(room.sandbox, "ls") == "disk.img\nlarge\n"

    assert "/workspace/large" in await expect_refusal(room, "/undo 2")
    await send_message(room, "/undo 2 force")
    assert "lost: /workspace/large" in join_notes(home)
    assert await run_command(room.sandbox, "ls") == "disk.img\n"

    await run_task(room, model, "cd /; seq 6000 | xargs touch; cd /workspace")
    await send_message(room, "/undo force")
    assert await run_command(room.sandbox, "test ! -e /1; stat -c '%s %b' *") == f"{1 << 40} 0\n"

    await run_command(room.sandbox, f"{create_large_file}r; mkdir d; cd d; seq 6000 | xargs touch")
    await send_message(room, "/sbx reset")
    assert "/workspace/larger (too large" in join_notes(home)
    assert "/workspace/d (holds too many files)" in join_notes(home)
    assert await run_command(room.sandbox, "ls -A") == ""


async def create_files(settings, model):
    """Returns the container's name. /workspace/note is newer than the last checkpoint."""
    async with Room.open(settings, "main") as room:
        await run_task(room, model, "echo old > note; echo tool > /opt/tool; rm /etc/motd")
        await run_command(room.sandbox, "echo newer > note")
        return room.sandbox.backend.name


def call_podman(*arguments):
    subprocess.run(["podman", *arguments], check=True, capture_output=True)


@pytest.mark.parametrize(("volume_removed", "note"), [(False, "newer"), (True, "old")])
async def test_a_removed_containers_files_are_recovered(room_settings, model, volume_removed, note):
    container_name = await create_files(room_settings, model)
    call_podman("rm", "--force", container_name)
    if volume_removed:
        call_podman("volume", "rm", f"{container_name}-workspace")
    for _ in range(2):
        async with Room.open(room_settings, "main") as room:
            output = await run_command(room.sandbox, "test ! -e /etc/motd; cat note /opt/tool")
            assert output == f"{note}\ntool\n"
    assert join_notes(room_settings.home).count("container was missing") == 1
    assert [event.how for event in list_events(room_settings.home, e.Restored)] == ["recovery"]


async def test_a_container_that_another_command_recreated_is_not_overwritten(room_settings, model):
    call_podman("rm", "--force", await create_files(room_settings, model))
    async with AsyncSandbox(room_settings.build_sandbox_spec("room-main", guarded=True)) as sandbox:
        await run_command(sandbox, "echo newer > /opt/tool")
    async with Room.open(room_settings, "main") as room:
        assert await run_command(room.sandbox, "cat note /opt/tool") == "newer\nnewer\n"
        (name,) = room.sandbox.snapshots.list_names()
        assert f"/sbx load {name}" in join_notes(room_settings.home)
        await send_message(room, f"/sbx load {name}")
        assert await run_command(room.sandbox, "cat note /opt/tool") == "old\ntool\n"


async def test_a_moved_home_keeps_its_files(room_settings, model):
    await create_files(room_settings, model)
    moved_home = room_settings.home.rename(room_settings.home.with_name("moved"))
    try:
        async with Room.open(replace(room_settings, home=moved_home), "main") as room:
            assert await run_command(room.sandbox, "cat note /opt/tool") == "newer\ntool\n"
    finally:
        moved_home.rename(room_settings.home)


def test_a_kill_during_undo_is_logged_and_reported_at_start(settings, model):
    home = settings.home
    # While /run/hang exists, this `tar` hangs after the restore has removed files.
    tar = '#!/bin/bash\\n[ $1 = x -a -e /run/hang ] && sleep 999; exec /bin/tar "$@"'
    install = f"printf '{tar}' > /usr/local/bin/tar; chmod +x /usr/local/bin/tar; echo old > old"
    model.add_replies(
        make_shell_call(install),
        "DONE: it ran",
        make_shell_call("mv old new; touch /run/hang"),
        "DONE: it ran",
    )

    def run_in_sandbox(command):
        return codriver("sandbox", "shell", "room-main", home=home, input=command).stdout

    with ChatProcess(home, model) as chat:
        chat.send_lines("/grant ai install", "/ai !rename", "/undo")
        chat.wait_for_line(r"^task 2 .* done ")
        run_in_sandbox("while [ -e new ]; do sleep 0.05; done; rm /run/hang")
    (started,) = list_events(home, e.RestoreStarted)
    assert not list_events(home, e.Restored)

    restarted = codriver("chat", home=home, model=model, input=f"/sbx load {started.target}\n")
    assert "The undo did not finish" in restarted.stdout
    assert f"/sbx load {started.target}" in join_notes(home)
    assert f"/sbx load {started.before}" in join_notes(home)
    assert run_in_sandbox("ls; cat old") == "old\nold\n"
