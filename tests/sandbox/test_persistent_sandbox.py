"""A persistent sandbox whose settings, home or container change between two starts."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from codriver.errors import UsageError
from codriver.sandbox.backends.podman.backend import (
    list_persistent_sandboxes,
    remove_persistent_sandbox,
)
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.backends.podman.home_id import ID_FILE, get_home_id
from codriver.sandbox.protocol import SandboxError
from codriver.sandbox.session import AsyncSandbox, reset_persistent_sandbox

podman = Podman()
WRITE_FILES, READ_FILES = "echo work >f; echo system >/etc/f", "cat f /etc/f"


@pytest.fixture(autouse=True)
def isolate_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


async def read_cgroup(sandbox, version_1_file, version_2_file):
    result = await sandbox.exec(f"cd /sys/fs/cgroup; cat {version_1_file} {version_2_file} 2>&-")
    return int(result.output.split()[0])


async def read_memory_megabytes(sandbox):
    return await read_cgroup(sandbox, "memory/memory.limit_in_bytes", "memory.max") >> 20


async def test_limits_are_applied_and_stored(settings):
    spec = settings.build_sandbox_spec("lab")
    async with AsyncSandbox(spec) as sandbox:
        await sandbox.run(WRITE_FILES)
        assert await read_cgroup(sandbox, "cpu/cpu.shares", "cpu.weight") in (128, *range(1, 30))
    for changed in (replace(spec, memory="64m", cpus=0.5), spec):
        async with AsyncSandbox(changed) as sandbox:
            assert await read_memory_megabytes(sandbox) == 64
            assert await read_cgroup(sandbox, "cpu/cpu.cfs_quota_us", "cpu.max") == 50_000
    with pytest.raises(SandboxError, match="cannot apply the memory"):
        await AsyncSandbox(replace(spec, memory="1k")).start()
    async with AsyncSandbox(replace(spec, memory="12g")) as sandbox:
        assert await read_memory_megabytes(sandbox) == 12 << 10
    async with AsyncSandbox(replace(spec, explicit_settings=frozenset({"memory"}))) as sandbox:
        assert await read_memory_megabytes(sandbox) == 4 << 10
        assert (await sandbox.run(READ_FILES)).output == "work\nsystem\n"


async def test_a_fixed_setting_is_refused_until_a_reset(settings):
    spec = settings.build_sandbox_spec("lab")
    other_image = f"localhost/codriver-test:{os.urandom(4).hex()}"
    explicit = replace(spec, explicit_settings=frozenset({"image", "network"}))
    async with AsyncSandbox(spec) as sandbox:
        await sandbox.run(WRITE_FILES)
        image_id = (
            await podman.run_command("inspect", "-f{{.Image}}", sandbox.backend.name)
        ).decode()
        await sandbox.run("rm /etc/f")
        await podman.run_command("commit", "--quiet", sandbox.backend.name, other_image)
        await sandbox.run(WRITE_FILES)
    try:
        changes = {"image": other_image, "network": "slirp4netns", "processes": 99}
        for setting, value in changes.items():
            with pytest.raises(UsageError, match=f"{setting} is {value}, .*sandbox reset lab"):
                await AsyncSandbox(replace(explicit, **{setting: value})).start()
        with pytest.raises(SandboxError, match="--image"):
            await reset_persistent_sandbox(replace(explicit, image="localhost/nonesuch"))
        async with AsyncSandbox(replace(explicit, image=image_id.strip())) as sandbox:
            assert (await sandbox.run(READ_FILES)).output == "work\nsystem\n"
        await reset_persistent_sandbox(replace(explicit, **changes))
        async with AsyncSandbox(replace(explicit, **changes)) as sandbox:
            assert sandbox.backend.image == other_image and not sandbox.recreated
            assert (await sandbox.run("cat f; ls -1 /sys/class/net")).output == "work\nlo\ntap0\n"
    finally:
        await remove_persistent_sandbox(spec)
        await podman.run_command("rmi", other_image)


async def test_a_missing_container_or_volume_is_reported(settings):
    async def start_and_get_flags():
        async with AsyncSandbox(settings.build_sandbox_spec("lab")) as sandbox:
            return sandbox.recreated, sandbox.workspace_recreated

    name = AsyncSandbox(settings.build_sandbox_spec("lab")).backend.name
    assert await start_and_get_flags() == (False, False)
    await podman.run_command("rm", name)
    assert await start_and_get_flags() == (True, False)
    assert await start_and_get_flags() == (False, False)
    await podman.run_command("volume", "rm", "--force", f"{name}-workspace")
    assert await start_and_get_flags() == (True, True)


async def test_a_moved_home_keeps_its_sandboxes_and_a_copy_gets_its_own(settings, tmp_path):
    spec = settings.build_sandbox_spec("lab")
    copy, moved = replace(spec, home=tmp_path / "copy"), replace(spec, home=tmp_path / "moved")
    async with AsyncSandbox(spec) as sandbox, AsyncSandbox(replace(spec, name=None)) as ephemeral:
        await sandbox.run(WRITE_FILES)
        shutil.copytree(spec.home, copy.home)
        assert await list_persistent_sandboxes(copy) == []
        async with AsyncSandbox(copy) as copied_sandbox:
            assert copied_sandbox.recreated and (await copied_sandbox.run("ls")).output == ""
        await remove_persistent_sandbox(copy)
        assert ephemeral.terminal.connection.is_alive
    spec.home.rename(moved.home)
    try:
        async with AsyncSandbox(moved) as sandbox:
            assert (
                not sandbox.recreated and (await sandbox.run(READ_FILES)).output == "work\nsystem\n"
            )
    finally:
        await remove_persistent_sandbox(moved)


def test_a_home_without_an_id_file_keeps_its_path_hash(tmp_path):
    (tmp_path / "old/sandboxes").mkdir(parents=True)
    expected = hashlib.sha256(os.fsencode(tmp_path / "old")).hexdigest()[:12]
    assert get_home_id(tmp_path / "old") == expected
    (tmp_path / "old").rename(tmp_path / "new")
    assert get_home_id(tmp_path / "old") != expected
    assert get_home_id(tmp_path / "new") == expected


@pytest.mark.parametrize("order", [("copy", "moved", "home"), ("moved", "home", "copy")])
def test_only_the_renamed_original_keeps_the_id(tmp_path, order):
    original_id = get_home_id(tmp_path / "home")
    shutil.copytree(tmp_path / "home", tmp_path / "copy")
    (tmp_path / "home").rename(tmp_path / "moved")
    assert [name for name in order if get_home_id(tmp_path / name) == original_id] == ["moved"]


def test_a_backup_restored_to_the_old_path_does_not_share_the_id(tmp_path):
    original_id = get_home_id(tmp_path / "home")
    shutil.copytree(tmp_path / "home", tmp_path / "backup")
    (tmp_path / "home").rename(tmp_path / "moved")
    assert get_home_id(tmp_path / "moved") == original_id
    (tmp_path / "backup").rename(tmp_path / "home")
    assert get_home_id(tmp_path / "home") != original_id == get_home_id(tmp_path / "moved")


def test_a_move_to_another_file_system_keeps_the_id(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        original_id = get_home_id(Path(directory, "home"))
        shutil.move(Path(directory, "home"), tmp_path / "home")
    assert get_home_id(tmp_path / "home") == original_id


def test_a_damaged_id_file_is_refused(tmp_path):
    (tmp_path / ID_FILE).write_text("{")
    with pytest.raises(SandboxError, match=ID_FILE):
        get_home_id(tmp_path)
