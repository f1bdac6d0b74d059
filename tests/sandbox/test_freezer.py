"""Stopping and resuming all of a sandbox's processes."""

import asyncio

import pytest

from codriver.sandbox.session import AsyncSandbox
from tests.support.shells import clean_sandbox as clean_sandbox
from tests.support.shells import start_and_wait_for_output

WAIT_FOR_FILE = "echo up; until test -e go; do sleep 0.02; done; echo finished"


async def get_states(sandbox, pattern):
    return (await sandbox.exec(f"ps -o state= -p $(pgrep -d, -xf '{pattern}')")).output.split()


async def test_only_running_processes_are_stopped_and_resumed(clean_sandbox):
    await clean_sandbox.run(
        "sleep 601 & sleep 602 & setsid -f su nobody -s /bin/sh -c 'exec sleep 603'"
    )
    await clean_sandbox.exec(
        'for n in 1 2 3; do until pgrep -xf "sleep 60$n"; do :; done; done', 20
    )
    await clean_sandbox.exec("pkill -STOP -xf 'sleep 602'")
    async with clean_sandbox.freeze_processes():
        async with clean_sandbox.freeze_processes():
            pass
        assert await get_states(clean_sandbox, "sleep 60[123]") == ["T"] * 3
    assert [state == "T" for state in await get_states(clean_sandbox, "sleep 60[123]")] == [0, 1, 0]
    assert (await clean_sandbox.run("jobs -r")).output.split()[1:] == [
        "Running",
        "sleep",
        "601",
        "&",
    ]


@pytest.mark.parametrize("wrapper", ["eval '{}'", "sh -c '{}'", "script -qec '{}' /dev/null"])
async def test_a_running_command_is_not_disturbed(clean_sandbox, wrapper):
    task = await start_and_wait_for_output(clean_sandbox, wrapper.format(WAIT_FOR_FILE), timeout=20)
    for _ in range(3):
        async with clean_sandbox.freeze_processes():
            pass
    await clean_sandbox.write_file("go", "")
    result = await task
    assert (result.exit_code, result.output) == (0, "up\nfinished\n")


async def test_frozen_time_does_not_count_toward_a_timeout(clean_sandbox):
    task = await start_and_wait_for_output(clean_sandbox, WAIT_FOR_FILE, timeout=2)
    async with clean_sandbox.freeze_processes():
        assert (await clean_sandbox.exec("touch go; sleep 60", 2.1)).timed_out
        assert not task.done()
    assert (await task).exit_code == 0


async def test_processes_resume_and_handle_sigterm_when_the_host_disconnects(settings):
    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        server = "trap 'echo >saved; exit' TERM HUP; echo >ready; sleep 600 & wait"
        await sandbox.exec(f'setsid -f bash -c "{server}"; until test -e ready; do :; done')
        async with sandbox.freeze_processes():
            async with asyncio.timeout(20):
                await sandbox.terminal.connection.close()
        assert (await sandbox.exec("ls")).output == "ready\nsaved\n"
