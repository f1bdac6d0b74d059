"""The disk guard. Every writer here is bounded, so a broken guard cannot fill the host's disk."""

import os
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from codriver.errors import UsageError
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import SandboxError, SandboxSpec
from codriver.sandbox.session import AsyncSandbox

MB = 1 << 20
REASON = "to keep the host's disk from filling"


@pytest.fixture(scope="module")
def small_filesystem(tmp_path_factory):
    directory = tmp_path_factory.mktemp("disk")
    image, mount_point = directory / "ext4.img", directory / "mount"
    mount_point.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-O^has_journal", image, "600M"], check=True)
    subprocess.run(["mount", "-o", "loop", image, mount_point], check=True)
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)
    image.unlink()


@pytest.fixture(scope="module")
async def small_sandbox(small_filesystem, image, tmp_path_factory):
    """/workspace has about 580 MB free, of which 500 MB are the reserve."""
    sandbox = AsyncSandbox(
        SandboxSpec(image=image, home=tmp_path_factory.mktemp("home"), disk_reserve="500m")
    )
    workspace = small_filesystem / "workspace"
    workspace.mkdir()
    workspace.chmod(0o777)
    options = ("-otype=none", "-oo=bind", f"-odevice={workspace}")
    await Podman().run_command("volume", "create", *options, f"{sandbox.backend.name}-workspace")
    async with sandbox:
        yield sandbox


@pytest.fixture
async def sandbox(small_sandbox):
    await small_sandbox.run("kept=yes")
    yield small_sandbox
    result = await small_sandbox.run("rm -rf /workspace/*; echo $kept >f; cat f")
    assert result.exit_code == 0 and result.output.startswith("yes\n")


@pytest.mark.parametrize(
    "command",
    [
        "yes > big; echo continued",
        "for n in {1..300}; do head -c 2M /dev/zero > part$n; done; echo continued",
        'printf -v line %99999s; for n in {1..6000}; do echo "$line"; done > big; echo continued',
        "setpriv --reuid=1000 --regid=1000 --clear-groups yes > big",
        "for n in {1..600}; do fallocate -l 1M part$n; done; echo continued",
    ],
)
async def test_a_foreground_writer_is_stopped(sandbox, small_filesystem, command):
    result = await sandbox.run(command, 60)
    assert (result.exit_code, result.timed_out, result.shell_lost) == (137, False, False)
    assert REASON in result.disk_error and result.output.endswith(f"{result.disk_error}\n")
    assert "continued" not in result.output
    assert 200 * MB < shutil.disk_usage(small_filesystem).free < 500 * MB


async def test_only_the_background_writer_is_killed(sandbox, small_filesystem):
    await sandbox.run("while sleep 0.01; do echo alive >> log; done & logger=$!")
    result = await sandbox.run(
        "(while :; do cat /dev/zero >> big; done) & wait $!; kill $logger && ! wait $logger", 60
    )
    assert result.exit_code == 0 and "killed bash, cat" in result.disk_error
    assert shutil.disk_usage(small_filesystem).free > 200 * MB


async def test_exec_and_stream_process_report_the_reason(sandbox):
    result = await sandbox.exec("yes > big")
    assert result.exit_code == 137 and REASON in result.output
    await sandbox.exec("rm big")
    with pytest.raises(SandboxError, match=REASON):
        [chunk async for chunk in sandbox.stream_process(["dd", "if=/dev/zero", "of=big", "bs=1M"])]


@pytest.mark.parametrize(
    "command",
    [
        "fallocate -l 10G big",
        "fallocate --keep-size -l 300M f",
        "python3 -c 'import os; os.posix_fallocate(os.open(\"big\", 66), 0, 300 << 20)'",
    ],
)
async def test_an_allocation_past_the_reserve_is_refused(sandbox, small_filesystem, command):
    result = await sandbox.run(f"touch f; {command}")
    assert result.exit_code == 1 and "No space left" in result.output and REASON in result.output
    assert shutil.disk_usage(small_filesystem).free > 500 * MB


async def test_allocations_that_fit_succeed(sandbox):
    result = await sandbox.run(
        "fallocate -l 20M a && truncate -s 1T b && fallocate -l 8M /dev/shm/c && stat -c%s a"
    )
    assert (result.output, result.disk_error) == (f"{20 * MB}\n", None)


async def test_nothing_is_killed_when_the_host_fills_the_disk(sandbox, small_filesystem):
    await sandbox.run("while sleep 0.01; do echo alive >> log; done & logger=$!")
    filler = small_filesystem / "filler"
    try:
        with filler.open("wb") as file:
            for step in range(1, 11):
                os.posix_fallocate(file.fileno(), 0, step * 50 * MB)
                result = await sandbox.run("head -c 100K /dev/zero > f; sleep 0.03")
                assert (result.exit_code, result.disk_error) == (0, None)
        assert (await sandbox.run("kill $logger && ! wait $logger")).exit_code == 0
    finally:
        filler.unlink()


async def test_a_writer_outside_the_workspace_is_stopped(settings):
    async with AsyncSandbox(
        replace(settings.build_sandbox_spec(), disk_reserve="9000t")
    ) as sandbox:
        result = await sandbox.run("head -c 1G /dev/zero > /var/big")
        assert result.exit_code == 137 and "killed head" in result.disk_error
        assert (await sandbox.run("rm /var/big")).exit_code == 0


def test_an_invalid_reserve_is_refused(settings):
    with pytest.raises(UsageError, match="disk_reserve is 'lots'"):
        AsyncSandbox(replace(settings.build_sandbox_spec(), disk_reserve="lots"))
