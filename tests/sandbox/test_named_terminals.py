"""Named terminals, and commands that outlast the call that started them."""

import asyncio

import pytest

from codriver.sandbox.protocol import TerminalError
from codriver.sandbox.terminal_manager import MAX_TERMINALS
from tests.support.shells import clean_sandbox  # noqa: F401
from tests.support.waiting import wait_until

# No test may reach this wait: each call returns on an event.
WAIT = 50
UPPERCASE_SERVER = """python3 -c '
import socket
server = socket.create_server(("127.0.0.1", 4000))
print("listening", end="", flush=True)
for line in (file := server.accept()[0].makefile("rw")):
    print(line.strip().upper(), file=file, flush=True)'"""


@pytest.fixture
async def sandbox(clean_sandbox):  # noqa: F811
    yield clean_sandbox
    await clean_sandbox.set_secrets({})
    for name in list(clean_sandbox.terminals.by_name):
        await clean_sandbox.terminals.close_terminal(name)


async def list_sleeps(sandbox):
    return sorted((await sandbox.exec("ps -C sleep -o args= | cut -c7-")).output.split())


async def test_each_terminal_has_its_own_shell(sandbox):
    await sandbox.start_command("cd /tmp; name=one", "one", WAIT)
    update = await sandbox.start_command('echo "$PWD [$name]"; false; (exit 3)', "two", WAIT)
    assert (update.output, update.result.exit_code) == ("/workspace []\n", 3)
    assert update.result.inner[0].command == "false"
    bound = sandbox.bind_terminal("one")
    assert (await bound.run("echo $name")).output == "one\n"
    assert await bound.resolve_path("a") == "/tmp/a"
    assert await sandbox.resolve_path("a") == "/workspace/a"


async def test_a_repl_answers_each_line_in_the_same_call(sandbox):
    update = await sandbox.start_command("python3 -q", "repl", WAIT)
    assert (update.output, update.is_waiting, update.result) == (">>> ", True, None)
    for number in range(30):
        update = await sandbox.send_input("repl", f"{number} * 1001\n", WAIT)
        assert update.output == f"{number} * 1001\n{number * 1001}\n>>> "
    update = await sandbox.send_input("repl", "import time; time.sleep(0.7); 6 * 7\n", WAIT)
    assert update.output.endswith("\n42\n>>> ")
    with pytest.raises(TerminalError, match="still running `python3 -q`"):
        await sandbox.start_command("true", "repl", WAIT)
    assert (await sandbox.send_input("repl", "exit(5)\n", WAIT)).result.exit_code == 5
    with pytest.raises(TerminalError, match="no command is running"):
        await sandbox.send_input("repl", "touch typed\n", WAIT)


async def is_listening(sandbox):
    return ":4000" in (await sandbox.exec("ss -Hltn")).output


async def test_a_connected_client_returns_the_remote_reply(sandbox):
    assert (await sandbox.start_command(UPPERCASE_SERVER, "server", 0.1)).result is None
    await wait_until(lambda: is_listening(sandbox))
    assert (await sandbox.start_command("nc 127.0.0.1 4000", "client", 0.2)).result is None
    assert (await sandbox.send_input("client", "hello\n", WAIT)).output == "hello\nHELLO\n"
    assert (await sandbox.send_input("client", "\x03", WAIT)).result.exit_code == 130
    assert (await sandbox.send_input("server", "", WAIT)).result.exit_code == 0


async def test_a_late_exit_code_is_reported(sandbox, monkeypatch):
    ended = []
    monkeypatch.setattr(sandbox.terminals, "on_command_end", ended.append)
    command = "until test -e go; do sleep 0.02; done; echo late; (exit 7)"
    update = await sandbox.start_command(command, "job", 0.05)
    assert not update.is_waiting
    assert await sandbox.poll_command(update.command_id) is None
    await sandbox.run("touch go")
    await wait_until(lambda: ended)
    assert (ended[0].output, ended[0].result.exit_code) == ("late\n", 7)
    assert await sandbox.poll_command(update.command_id) == ended[0].result


async def test_a_full_screen_program_is_read_as_a_screen(sandbox):
    await sandbox.run("seq -f 'line %g' 200 > lines")
    update = await sandbox.start_command("less lines", "pager", WAIT)
    assert update.is_screen
    assert update.output.startswith("line 1\nline 2\n")
    update = await sandbox.send_input("pager", "G", WAIT)
    assert update.output.endswith("line 200\n(END)")
    assert "line 1\n" not in update.output
    assert (await sandbox.send_input("pager", "q", WAIT)).result.exit_code == 0


async def test_stopping_and_closing_spare_other_terminals(sandbox):
    first, second = sandbox.bind_terminal("first"), sandbox.bind_terminal("second")
    await first.start_command("sleep 101; sleep 102", "first", 0)
    await second.run("env -i setsid -f sleep 201; sleep 202 &")
    await second.start_command("sleep 203", "third", 0.1)
    await first.start_command("setsid -f sleep 103", "second", WAIT)
    await first.kill_jobs()
    assert await list_sleeps(sandbox) == ["201", "202", "203"]
    await sandbox.terminals.close_terminal("second")
    assert await list_sleeps(sandbox) == ["203"]
    assert [it.command for it in sandbox.list_terminals()] == [None, None, "sleep 203"]


async def test_secrets_and_freezing_cover_every_terminal(sandbox):
    await sandbox.set_secrets({"TOKEN": "hunter2-value"})
    update = await sandbox.start_command('echo "$TOKEN"; read -p more:', "secret", WAIT)
    assert update.output == "[secret TOKEN]\nmore:"
    assert "hunter2" not in await sandbox.read_screen("secret")
    await sandbox.start_command("sleep 100", "frozen", 0.1)
    async with sandbox.freeze_processes():
        assert (await sandbox.exec("ps -C sleep -o state=")).output == "T\n"
    assert (await sandbox.send_input("secret", "\n", WAIT)).result.exit_code == 0


async def test_a_person_answers_a_password_prompt_within_the_call(sandbox):
    prompts = []
    call = sandbox.start_command(
        "read -sp Password: p; echo ${#p}", "login", WAIT, on_input=prompts.append, is_attended=True
    )
    task = asyncio.create_task(call)
    assert await wait_until(lambda: prompts) == [True]
    sandbox.terminals.by_name["login"].answer_prompt(b"hunter2\r")
    assert (await task).output == "Password:7\n"


async def test_run_replaces_a_command_that_waits_for_input(sandbox):
    assert (await sandbox.start_command("cat", "main", WAIT)).is_waiting
    with pytest.raises(TerminalError, match="at most 4095 bytes"):
        await sandbox.send_input("main", "x" * 5000 + "\n", WAIT)
    assert (await sandbox.run("echo next")).output == "next\n"


async def test_names_and_the_terminal_count_are_limited(sandbox):
    for name in ("", "../up", "two words", "x" * 33):
        with pytest.raises(TerminalError, match="name"):
            await sandbox.start_command("true", name, WAIT)
    for index in range(1, MAX_TERMINALS):
        sandbox.terminals.open_terminal(f"t{index}")
    with pytest.raises(TerminalError, match=f"limit is {MAX_TERMINALS}"):
        await sandbox.start_command("true", "extra", WAIT)


async def test_a_lost_sandbox_ends_its_commands_and_keeps_the_terminals(sandbox):
    update = await sandbox.start_command("sleep 100", "job", 0.05)
    await sandbox.terminal.connection.close()
    assert (await sandbox.start_command("echo again", "other", WAIT)).output == "again\n"
    assert (await sandbox.poll_command(update.command_id)).shell_lost
    assert (await sandbox.start_command("true", "job", WAIT)).result.exit_code == 0
