"""Password prompts: when they are reported, and where their answers go."""

import asyncio

import pytest

from tests.support.shells import clean_sandbox as clean_sandbox
from tests.support.shells import screen as screen
from tests.support.waiting import wait_until


def start_attended_command(sandbox, command):
    """Returns the command's task, and a list that receives `secret` for each prompt."""
    prompts = []
    task = sandbox.run(command, 20, on_input=lambda secret: prompts.append(secret) or True)
    return asyncio.create_task(task), prompts


@pytest.mark.parametrize(
    "command",
    [
        "read -rsp Password: a; read -rsp Again: b; echo ${#a}${#b}",
        "read -s -n 20 -p Passwort: a; read -s -n 20 -p Nochmal: b; echo ${#a}${#b}",
        "read -s a; read -s b; echo ${#a}${#b}",
        "script -qec \"bash -c 'read -sp A: a; read -sp B: b; echo \\${#a}\\${#b}'\" /dev/null",
        "python3 -c 'from getpass import getpass as g; print(10 * len(g()) + len(g()))'",
    ],
)
async def test_each_password_prompt_is_reported_as_secret(clean_sandbox, screen, command):
    task, prompts = start_attended_command(clean_sandbox, command)
    for count, keys in enumerate([b"hunter2\rspare\r", b"hunter23\r"], 1):
        await wait_until(lambda count=count: len(prompts) == count or task.done())
        clean_sandbox.terminal.send_keys(keys[:1])
        clean_sandbox.terminal.answer_prompt(keys[1:])
    assert (await task).output.endswith("78\n")
    assert prompts == [True, True]
    assert b"unter" not in screen and b"spare" not in screen


async def test_a_password_prompt_is_reported_while_output_continues(clean_sandbox):
    task, prompts = start_attended_command(
        clean_sandbox, "while sleep 0.05; do echo .; done & read -s; kill $!"
    )
    await wait_until(lambda: prompts, timeout=5)
    clean_sandbox.terminal.answer_prompt(b"\r")
    await task
    assert prompts == [True]


async def test_an_unattended_short_timed_read_is_not_interrupted(clean_sandbox):
    result = await clean_sandbox.run("read -st 0.2 -p Key:; echo finished")
    assert (result.exit_code, result.output) == (0, "Key:finished\n")


@pytest.mark.parametrize("read", ["read -sp Password:", "read -s -n 20 -p Clave:"])
async def test_keys_for_an_ended_prompt_reach_nothing(clean_sandbox, screen, read):
    task, prompts = start_attended_command(
        clean_sandbox, f"bash -c '{read}'; stty sane; echo; read; echo [$REPLY]"
    )
    await wait_until(lambda: prompts)
    await clean_sandbox.exec("pkill -f '^bash -c read'")
    await wait_until(lambda: len(prompts) == 2)
    # The keys were in transit, addressed to the first prompt.
    clean_sandbox.terminal.set_prompt(1)
    clean_sandbox.terminal.answer_prompt(b"hunter2\r")
    clean_sandbox.terminal.send_keys(b"visible\r")
    assert (await task).output.endswith("[visible]\n")
    assert prompts == [True, False] and b"hunter2" not in screen


async def test_keys_typed_during_a_release_are_not_echoed(clean_sandbox, screen):
    await clean_sandbox.terminal.acquire_control(lambda typed: None)
    clean_sandbox.terminal.send_keys(b"python3 -c 'import getpass; getpass.getpass()'\r")
    await wait_until(lambda: b"Password:" in screen)
    release = asyncio.create_task(clean_sandbox.terminal.release_control())
    while not release.done():
        clean_sandbox.terminal.send_keys(b"hunter2")
        await asyncio.wait([release], timeout=0.01)
    assert (await clean_sandbox.run("read -t 0.1; echo [$REPLY]")).output == "[]\n"
    assert b"hunter2" not in screen


async def test_a_partial_password_does_not_reach_the_next_prompt(clean_sandbox):
    task, prompts = start_attended_command(
        clean_sandbox, "read -st 1 -p Password:; echo; read; echo [$REPLY]"
    )
    await wait_until(lambda: prompts)
    clean_sandbox.terminal.answer_prompt(b"hunt")
    await wait_until(lambda: len(prompts) == 2)
    clean_sandbox.terminal.answer_prompt(b"visible\r")
    assert (await task).output.endswith("[visible]\n")
