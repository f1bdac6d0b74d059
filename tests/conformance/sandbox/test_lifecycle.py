"""Persistence, ownership and resource limits."""

import pytest
from msgspec.structs import replace

from codriver.errors import UsageError
from codriver.sandbox.backends.registry import list_persistent_sandboxes, remove_persistent_sandbox
from codriver.sandbox.session import AsyncSandbox

FORK_BOMB = """
import os, time
while True:
    try: os.fork() or os.setsid()
    except OSError: time.sleep(0.05)
"""


async def test_a_persistent_sandbox_keeps_its_files_and_has_one_owner(settings):
    spec = settings.build_sandbox_spec("lab")
    async with AsyncSandbox(spec) as sandbox:
        await sandbox.run("mkdir sub; cd sub; echo work >f; echo system >/etc/f; lost=1")
        with pytest.raises(UsageError, match="open in another"):
            await AsyncSandbox(spec).start()
        with pytest.raises(UsageError, match="open in another"):
            await remove_persistent_sandbox(spec)
        assert [info.in_use for info in await list_persistent_sandboxes(spec)] == [True]
    assert not [path for path in (spec.home, *spec.home.rglob("*")) if path.stat().st_mode & 0o77]
    (info,) = await list_persistent_sandboxes(spec)
    assert (info.name, info.in_use) == ("lab", False)
    async with AsyncSandbox(spec) as sandbox:
        assert (await sandbox.run("cat f /etc/f; echo $lost")).output == "work\nsystem\n\n"
    await remove_persistent_sandbox(spec)
    assert not await list_persistent_sandboxes(spec)


async def test_the_shell_survives_the_memory_and_process_limits(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = replace(settings.build_sandbox_spec(), memory="128m", processes=40)
    async with AsyncSandbox(spec) as sandbox:
        assert (await sandbox.run("kept=yes; tail /dev/zero")).exit_code == 137
        assert (await sandbox.run(f"python3 -c '{FORK_BOMB}'", 1)).timed_out
        assert (await sandbox.run("echo $kept; pgrep -cx python3")).output == "yes\n0\n"
    assert not (tmp_path / "oom").exists()


@pytest.mark.parametrize("name", ["", "../x", "-x", "a b", "x" * 65])
def test_invalid_names_are_rejected(settings, name):
    with pytest.raises(UsageError, match="cannot name"):
        AsyncSandbox(settings.build_sandbox_spec(name))
