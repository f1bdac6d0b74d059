"""Confinement, and the lifecycle of podman's containers and volumes."""

import asyncio
import subprocess
import sys

import pytest
from msgspec.structs import replace

from codriver.sandbox.backends.podman.backend import (
    PodmanBackend,
    remove_orphans,
    remove_persistent_sandbox,
)
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import SandboxError, SandboxLost
from codriver.sandbox.session import AsyncSandbox
from tests.support.shells import start_and_wait_for_output
from tests.support.waiting import wait_until

podman = Podman()


async def list_resources(name):
    containers = await podman.run_command("ps", "-aq", f"--filter=name={name}")
    return containers + await podman.run_command("volume", "ls", "-q", f"--filter=name={name}")


async def test_an_ephemeral_sandbox_is_confined_and_leaves_nothing(settings, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://host-secret.invalid")
    monkeypatch.setenv("OPENAI_API_KEY", "host-secret")
    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        command = "env; cat /proc/self/status /etc/hosts; ls /sys/class/net"
        output = (await sandbox.run(command)).output
        assert "host-secret" not in output and "containers.internal" not in output
        assert "NoNewPrivs:\t1" in output and "CapBnd:\t00000000000424fb" in output
        assert output.endswith("::1 localhost\nlo\n")
        tools = "git gobuster john nc python3 sqlmap tmux"
        command = f"type {tools} && test -s /usr/share/wordlists/john.lst && nmap -p1 localhost"
        assert (await sandbox.run(command)).exit_code == 0
    assert not await list_resources(sandbox.backend.name) and not sandbox.directory.exists()
    with pytest.raises(SandboxError, match="closed"):
        await sandbox.run("true")


async def test_cancelling_the_start_leaves_nothing(settings):
    sandbox = AsyncSandbox(settings.build_sandbox_spec())
    start = asyncio.create_task(sandbox.start())
    await wait_until((sandbox.directory / "podman").exists)
    start.cancel()
    # The second cancellation arrives while the first is deferred.
    await asyncio.sleep(0)
    start.cancel()
    await asyncio.wait([start])
    assert start.cancelled() and not await list_resources(sandbox.backend.name)


async def test_a_destroyed_system_is_replaced_and_removal_leaves_nothing(settings, tmp_path):
    spec = settings.build_sandbox_spec("lab")
    assert PodmanBackend(spec).name != PodmanBackend(replace(spec, home=tmp_path)).name
    async with AsyncSandbox(spec) as sandbox:
        await sandbox.run("echo work >f; rm -rf /usr")
    async with AsyncSandbox(spec) as sandbox:
        assert (await sandbox.run("cat f")).output == "work\n"
    await remove_persistent_sandbox(spec)
    assert not await list_resources(sandbox.backend.name) and not sandbox.directory.exists()


@pytest.mark.parametrize("arguments", [("kill",), ("rm", "-f", "-t0")], ids=["killed", "removed"])
async def test_a_lost_container_raises_and_is_restarted(sandbox, arguments):
    task = await start_and_wait_for_output(sandbox, "echo work >f; echo up; sleep 60")
    await podman.run_command(*arguments, sandbox.backend.name)
    with pytest.raises(SandboxLost):
        await task
    assert (await sandbox.run("cat f")).output == "work\n"


OWNER_SCRIPT = """
import asyncio, sys
from codriver import open_sandbox
async def main():
    async with open_sandbox(image=sys.argv[1], home=sys.argv[2]) as sandbox:
        await sandbox.run("sleep 600 &")
        print(sandbox.backend.name, flush=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""


async def test_an_orphaned_container_stops_and_is_removed(settings):
    argv = [sys.executable, "-c", OWNER_SCRIPT, settings.image, settings.home]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as owner:
        name = owner.stdout.readline().strip()
        await remove_orphans(settings.build_sandbox_spec())
        resources = await list_resources(name)
        owner.kill()
    assert name and resources
    await asyncio.wait_for(podman.run_command("wait", name), 30)
    await remove_orphans(settings.build_sandbox_spec())
    assert not await list_resources(name) and not list(settings.home.glob("throwaways/*"))


async def test_a_remote_podman(settings, tmp_path):
    socket = tmp_path / "podman.sock"
    service = subprocess.Popen(
        podman.build_argv("system", "service", "--time=120", f"unix://{socket}")
    )
    try:
        await wait_until(socket.exists)
        spec = replace(settings.build_sandbox_spec(), podman_url=f"unix://{socket}")
        async with AsyncSandbox(spec) as sandbox:
            await sandbox.write_file("f", bytes(range(256)) * 8000)
            assert await sandbox.read_bytes("f") == bytes(range(256)) * 8000
            assert (await sandbox.run("sleep 60", 0.2)).timed_out
            await podman.run_command("kill", sandbox.backend.name)
            await wait_until(lambda: not sandbox.terminal.connection.is_alive)
            assert (await sandbox.run("wc -c <f; (exit 3)")).exit_code == 3
        assert not await list_resources(sandbox.backend.name)
    finally:
        service.terminate()
        service.wait()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "localhost/nonesuch"}, "codriver setup"),
        ({"image": "--privileged"}, "--image"),
        ({"memory": "lots"}, "such as 4g"),
        ({"podman_url": "unix:///nonexistent/podman.sock"}, "--podman-url"),
    ],
)
async def test_a_failed_start_names_the_remediation(settings, change, message):
    sandbox = AsyncSandbox(replace(settings.build_sandbox_spec(), **change))
    with pytest.raises(SandboxError, match=message):
        await sandbox.start()
    assert not await list_resources(sandbox.backend.name)


async def test_podman_missing(settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SandboxError, match="not installed"):
        patch.setenv("PATH", "/nonexistent")
        await AsyncSandbox(settings.build_sandbox_spec()).start()
