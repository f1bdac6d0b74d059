"""The shared terminal's output, keyboard input, and transfer of control."""

import asyncio
import random

import pytest

from codriver.sandbox.output import clean_output
from codriver.sandbox.protocol import TypedCommand
from tests.support.shells import clean_sandbox as clean_sandbox
from tests.support.shells import screen as screen
from tests.support.shells import start_and_wait_for_output
from tests.support.waiting import wait_until


@pytest.fixture
async def typed(clean_sandbox, screen):
    """Gives a person control of the terminal, and returns the commands that they type."""
    lines = []
    await clean_sandbox.run("kept=yes")
    await clean_sandbox.terminal.acquire_control(lines.append)
    return lines


async def test_the_screen_shows_prompt_command_and_output_as_text(clean_sandbox, screen):
    await clean_sandbox.run("printf out # \x1b[2J\n:")
    clean_sandbox.terminal.show_notice("a note \x1b[2J")
    assert clean_output(bytes(screen)) == (
        "ai@sandbox:/workspace# printf out # \\x1b[2J\n> :\nout\n"
        "a note \\x1b[2J\nai@sandbox:/workspace# "
    )


async def test_a_password_reaches_the_command_and_nothing_else(clean_sandbox, screen):
    def answer_prompt(secret):
        clean_sandbox.terminal.send_keys(b"hunter2\rspare\r" if secret else b"\r")
        return True

    result = await clean_sandbox.run(
        'read -rsp "Password: " word; echo ${#word}', on_input=answer_prompt
    )
    assert result.output == "Password: 7\n"
    clean_sandbox.terminal.send_keys(b"late\r")
    assert (await clean_sandbox.run("read -t 0.2 line; echo [$line]")).output == "[]\n"
    assert b"hunter2" not in screen


async def test_ctrl_c_ends_the_ais_command_list(clean_sandbox):
    task = await start_and_wait_for_output(
        clean_sandbox, "kept=yes; sh -c 'echo up; exec sleep 60'; kept=no"
    )
    clean_sandbox.terminal.send_keys(b"\x03")
    assert (await task).exit_code == 130
    assert (await clean_sandbox.run("echo $kept")).output == "yes\n"


async def test_a_timeout_during_a_fork_does_not_affect_the_next_command(clean_sandbox):
    rng = random.Random(1)
    for _ in range(100):
        # In about 7% of these runs, the interrupt arrives between bash's fork and its wait.
        await clean_sandbox.run("sleep 99", rng.uniform(0.0005, 0.004))
        result = await clean_sandbox.run("(exit 5); echo ${PIPESTATUS[*]}")
        assert result.output == "5\n"


async def test_a_resize_reaches_the_pty(clean_sandbox):
    clean_sandbox.terminal.resize(30, 100)
    assert (await clean_sandbox.run("stty size")).output == "30 100\n"


async def test_a_person_drives_the_same_shell_with_readline(clean_sandbox, screen, typed):
    for count, keys in enumerate(
        [b"cd /et\t\r", b"cho $kept-$((6*7))\x01e; \x7f\x7f\r", b"false\r"], 1
    ):
        clean_sandbox.terminal.send_keys(keys)
        await wait_until(lambda count=count: len(typed) == count)
    assert typed == [
        TypedCommand("cd /etc/", 0),
        TypedCommand("echo $kept-$((6*7))", 0),
        TypedCommand("false", 1),
    ]
    assert clean_sandbox.cwd == "/etc"
    pending_run = asyncio.create_task(clean_sandbox.run("pwd; false | true"))
    clean_sandbox.terminal.send_keys(b"touch /workspace/half")
    await wait_until(lambda: b"half" in screen)
    assert b"yes-42" in screen and not pending_run.done()
    await clean_sandbox.terminal.release_control()
    result = await pending_run
    assert b"^C" not in screen
    assert (result.output, result.inner[0].command) == ("/etc\n", "false")
    assert (await clean_sandbox.run("ls /workspace; echo $kept")).output == "yes\n"


@pytest.mark.parametrize("program", ["vim notes", "sleep 60; touch late", "bash", "python3"])
async def test_a_release_suspends_the_persons_program(clean_sandbox, typed, program):
    name = program.split()[0]
    clean_sandbox.terminal.send_keys(program.encode() + b"\r")
    await clean_sandbox.exec(
        f"until ps -o stat=,args= -C {name} | grep -v norc | grep -q +; do :; done"
    )
    await clean_sandbox.terminal.release_control()
    result = await clean_sandbox.run("echo $kept; ls; jobs -s")
    assert result.output.startswith("yes\n[1]+  Stopped") and name in result.output
    assert typed == [TypedCommand(program, None)]


@pytest.mark.parametrize("keys", [b"unset PROMPT_COMMAND; set -o vi\r", b"echo 'open\r", b"read\r"])
async def test_a_release_regains_the_shell_from_any_state(clean_sandbox, screen, typed, keys):
    clean_sandbox.terminal.send_keys(keys)
    await wait_until(lambda: keys + b"\n" in screen)
    await clean_sandbox.terminal.release_control()
    assert (await clean_sandbox.run("echo $kept")).output == "yes\n"


async def test_a_person_who_exits_gets_a_new_prompt(clean_sandbox, screen, typed):
    clean_sandbox.terminal.send_keys(b"exit 4\r")
    await wait_until(lambda: typed and screen.count(b"root@sandbox") == 2)
    clean_sandbox.terminal.send_keys(b"true\r")
    await wait_until(lambda: len(typed) == 2)
    assert typed == [TypedCommand("exit 4", 4), TypedCommand("true", 0)]


@pytest.mark.parametrize("template", [b"\x1b[200~%s\x1b[201~\r", b"%s\r"], ids=["bracketed", "raw"])
async def test_each_pasted_command_is_recorded(clean_sandbox, typed, template):
    clean_sandbox.terminal.send_keys(
        template % b"echo one\r(exit 3)\rfor n in 1; do\rfalse; done\recho last"
    )
    await wait_until(lambda: typed and typed[-1].command == "echo last")
    assert typed == [
        TypedCommand("echo one", 0),
        TypedCommand("(exit 3)", 3),
        TypedCommand("for n in 1; do false; done", 1),
        TypedCommand("echo last", 0),
    ]


@pytest.mark.parametrize("setting", ["HISTCONTROL=ignoreboth", "HISTSIZE=0", "HISTIGNORE='*'"])
async def test_history_settings_hide_no_command(clean_sandbox, typed, setting):
    clean_sandbox.terminal.send_keys(f"{setting}\r echo hidden\r".encode())
    await wait_until(lambda: len(typed) == 2)
    assert typed == [TypedCommand(setting, 0), TypedCommand("echo hidden", 0)]


async def test_a_command_is_not_recorded_as_the_previous_one_with_history_off(clean_sandbox, typed):
    clean_sandbox.terminal.send_keys(b"set +o history\r(exit 3)\r")
    await wait_until(lambda: len(typed) == 2)
    assert "history is off" in typed[1].command and typed[1].exit_code == 3


OUTPUT_LOOP = "while sleep 0.05; do echo drawn$((6*7)); done"


@pytest.mark.parametrize(
    ("program", "survivor"),
    [
        (f"tmux new '{OUTPUT_LOOP}'", "tmux"),
        (f"bash\rtmux new -d '{OUTPUT_LOOP}'; tmux attach", "tmux"),
        (f"su nobody -s /bin/bash\rSHELL=/bin/bash tmux new '{OUTPUT_LOOP}'", "tmux"),
        ("setsid -f cat; echo drawn$((6*7))", "cat"),
    ],
    ids=["tmux", "nested", "other-user", "setsid"],
)
async def test_no_program_keeps_the_terminal_after_a_release(
    clean_sandbox, screen, typed, program, survivor
):
    clean_sandbox.terminal.send_keys(program.encode() + b"\r")
    await wait_until(lambda: b"drawn42" in screen)
    await clean_sandbox.terminal.release_control()
    assert (await clean_sandbox.run("sleep 0.3; echo $kept")).output == "yes\n"
    assert (await clean_sandbox.exec(f"pgrep {survivor}")).exit_code == 0
    lines = []
    await clean_sandbox.terminal.acquire_control(lines.append)
    for key in b"echo every key reaches one shell\r":
        clean_sandbox.terminal.send_keys(bytes([key]))
        await wait_until(lambda key=key: key == 13 or screen.endswith(bytes([key])), timeout=5)
    await wait_until(lambda: lines)
    assert lines == [TypedCommand("echo every key reaches one shell", 0)]
