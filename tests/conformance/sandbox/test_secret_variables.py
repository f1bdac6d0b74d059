"""set_secrets(): commands get the values, and no output contains them."""

import pytest

from codriver.errors import UsageError
from codriver.sandbox.output import clean_output
from codriver.sandbox.protocol import TypedCommand
from tests.support.waiting import wait_until

VALUE = "Zq7'x $y-0f3a9c"
PLACEHOLDER = "[secret TOKEN]"


@pytest.fixture
async def secret_sandbox(clean_sandbox):
    await clean_sandbox.set_secrets({"TOKEN": VALUE})
    yield clean_sandbox
    await clean_sandbox.set_secrets({})


@pytest.mark.parametrize(
    "command",
    [
        'echo "$TOKEN"',
        'printf %s "${TOKEN:0:5}"; sleep 0.1; echo "${TOKEN:5}"',
        "printenv TOKEN | grep --color=always 0f",
    ],
)
async def test_output_is_redacted(secret_sandbox, screen, command):
    chunks = []
    result = await secret_sandbox.run(f"seq 500; {command}", on_output=chunks.append)
    assert result.output.endswith(f"\n{PLACEHOLDER}\n")
    assert "".join(chunks) == result.output == await secret_sandbox.read_file(result.output_path)
    assert f"500\n{PLACEHOLDER}\n" in clean_output(bytes(screen))
    assert (await secret_sandbox.exec(command)).output == f"{PLACEHOLDER}\n"


async def test_the_value_is_in_no_file_argv_or_history(secret_sandbox):
    await secret_sandbox.set_secrets({})
    await secret_sandbox.write_file("/tmp/earlier", VALUE)
    earlier = await secret_sandbox.run("seq 500; cat /tmp/earlier; rm /tmp/earlier")
    await secret_sandbox.set_secrets({"TOKEN": VALUE})
    assert (await secret_sandbox.read_file(earlier.output_path)).endswith(PLACEHOLDER)
    search = 'grep -rlsFf <(echo "$TOKEN") -D skip'
    result = await secret_sandbox.run(
        f"history >/tmp/history; {search} /dev/.command /run /tmp /root /proc/[0-9]*/cmdline"
    )
    assert result.output == ""


async def test_secrets_survive_a_restart_and_can_be_removed(secret_sandbox):
    await secret_sandbox.terminal.connection.close()
    assert (await secret_sandbox.run("echo ${#TOKEN}; exit")).output.startswith(f"{len(VALUE)}\n")
    assert (await secret_sandbox.run("echo ${#TOKEN}")).output == f"{len(VALUE)}\n"
    await secret_sandbox.set_secrets({})
    for run in (secret_sandbox.run, secret_sandbox.exec):
        assert (await run("echo ${TOKEN-unset}")).output == "unset\n"


async def test_a_person_at_the_prompt_gets_a_new_secret(secret_sandbox, screen):
    lines = []
    await secret_sandbox.terminal.acquire_control(lines.append)
    await secret_sandbox.set_secrets({"OTHER": "contraseña-77"})
    secret_sandbox.terminal.send_keys('test "$OTHER" = contraseña-77\r'.encode())
    await wait_until(lambda: lines)
    assert lines == [TypedCommand('test "$OTHER" = [secret OTHER]', 0)]
    assert b"contrase" not in screen


@pytest.mark.parametrize("values", [{"A B": "x"}, {"A": "x\0y"}, {"A": "x" * 200_000}])
async def test_invalid_secrets_are_refused(shared_sandbox, values):
    with pytest.raises(UsageError):
        await shared_sandbox.set_secrets(values)
