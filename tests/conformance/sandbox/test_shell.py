"""The shared shell: hidden failures, waits for input, kills and long output."""

import asyncio

import pytest
from msgspec.structs import replace

from codriver.errors import UsageError
from codriver.sandbox.output import MAX_OUTPUT_BYTES
from codriver.sandbox.protocol import FileError
from codriver.sandbox.session import AsyncSandbox
from tests.support.shells import start_and_wait_for_output
from tests.support.waiting import wait_until


async def wait_for_output(sandbox, command, expected):
    async def has_expected_output():
        return (await sandbox.exec(command)).output == expected

    await wait_until(has_expected_output, f"{command!r} to print {expected!r}")


@pytest.mark.parametrize(
    ("command", "inner"),
    [
        ("ls /no | tail -1", [("ls /no", 2)]),
        ("ls /no; echo ok", [("ls /no", 2)]),
        ("ls /no || true", [("ls /no", 2)]),
        ("false; echo a | cat | cat", [("false", 1)]),
        ("for f in /no /etc/passwd; do cat $f; done", [("cat $f", 1)]),
        ("mkdir d; (cd d; ls /no) | tail", [("ls /no", 2)]),
        ("f() { ls /no; echo in; }; f; f | cat", [("ls /no", 2)]),
        ("false; sleep 0 & true", [("false", 1)]),
        ("false | true; for ((i=0; i<2; i++)); do :; done", [("false", 1)]),
        ("echo 1 | while read n; do ls /no; done; true", [("ls /no", 2)]),
        ('echo "$(ls /no; echo b)"', [("ls /no", 2)]),
        ("IFS=,; false | true | (exit 3) | true", [("false", 1), ("exit 3", 3)]),
        ("echo a | cat; cd /tmp && true", []),
    ],
)
async def test_hidden_failures_are_collected(clean_sandbox, command, inner):
    await clean_sandbox.run("(exit 9) | (exit 9)")
    result = await clean_sandbox.run(command)
    assert result.exit_code == 0
    assert [(status.command, status.exit_code) for status in result.inner] == inner


async def test_collecting_changes_nothing_that_bash_reports(clean_sandbox):
    result = await clean_sandbox.run(
        'false | true; echo ${PIPESTATUS[@]} $?; : a b; echo "$_"; (exit 7)'
    )
    assert result.output == "1 0 0\nb\n"
    assert (await clean_sandbox.run("echo $?")).output == "7\n"
    assert (await clean_sandbox.run("set -x; : a; set +x")).output == "++ : a\n++ set +x\n"
    assert not (await clean_sandbox.run("set -e; false && true")).shell_lost
    assert (await clean_sandbox.run("false; echo on")).output == ""


async def test_collecting_resumes_after_a_long_loop_and_a_users_trap(clean_sandbox):
    for command in ("for i in {1..6000}; do :; done", "trap : DEBUG", "trap - DEBUG"):
        await clean_sandbox.run(command)
    assert (await clean_sandbox.run("false | true")).inner[0].command == "false"


async def test_replaying_the_shells_state_forges_nothing(clean_sandbox):
    state = "{ set; trap -p; history; cat /dev/.command /proc/$$/environ /proc/1/environ; }"
    forged = r"printf '\0end %s 0 /\0' $(grep -aoE '[0-9a-f]{16}' state) 0"
    command = f"{state} >state; cat state; {forged}; {forged} >&253; sleep 0.1; echo last; (exit 5)"
    result = await clean_sandbox.run(command)
    assert result.exit_code == 5 and result.output.endswith("last\n")


async def test_a_new_shell_starts_in_the_previous_directory(clean_sandbox):
    result = await clean_sandbox.run("mkdir sub; cd sub; exit 3")
    assert (result.exit_code, result.shell_lost) == (3, True)
    assert (await clean_sandbox.run("pwd")).output == "/workspace/sub\n"


@pytest.mark.parametrize(
    ("command", "is_secret"),
    [
        ("cat", False),
        ("read -rp 'Go on? [y/n] '", False),
        ("python3 -c 'import getpass; getpass.getpass()'", True),
        ("python3", False),
        ("python3 -c 'import select; e = select.epoll(); e.register(0, 1); e.poll()'", False),
        ("less /etc/passwd", False),
        ("su nobody -s /bin/sh -c python3", False),
        ("tmux", False),
    ],
)
async def test_a_wait_for_input_is_interrupted(clean_sandbox, command, is_secret):
    prompts = []
    result = await clean_sandbox.run(
        f"kept=yes; {command}; touch late", 30, on_input=prompts.append
    )
    assert (result.wanted_input, result.timed_out, result.exit_code) == (True, False, None)
    assert prompts == [is_secret]
    assert (await clean_sandbox.run("echo $kept; ls")).output == "yes\n"


SCANNER = """
import socket, sys, threading, time
server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=sys.stdin.read, daemon=True).start()
time.sleep(60)
"""


@pytest.mark.parametrize(
    "command",
    [
        "printf 'Working: '; sleep 60",
        "nc -l 127.0.0.1 4000 >/dev/null & until nc 127.0.0.1 4000; do :; done",
        "nmap -n -sT -Pn --scan-delay 2s -p1-30 127.0.0.1",
        "script -qc 'sleep 60' /dev/null",
        f"python3 -c '{SCANNER}'",
    ],
)
async def test_a_slow_or_listening_command_is_not_interrupted(clean_sandbox, command):
    result = await clean_sandbox.run(command, 1.4)
    assert result.timed_out and not result.wanted_input


async def test_cancellation_kills_only_the_commands_processes(clean_sandbox):
    await clean_sandbox.run("kept=yes; trap '' INT; sleep 501 & setsid -f sleep 501")
    task = await start_and_wait_for_output(
        clean_sandbox,
        "cd /tmp; sleep 502 & setsid -f sleep 502; (sleep 502 &); echo up; sleep 502; kept=no",
    )
    task.cancel()
    await asyncio.wait([task])
    assert clean_sandbox.cwd == "/tmp"
    assert (
        await clean_sandbox.exec("pgrep -cxf 'sleep 501'; pgrep -cxf 'sleep 502'")
    ).output == "2\n0\n"
    assert (await clean_sandbox.run("echo $kept")).output == "yes\n"


async def test_kill_jobs_excludes_earlier_commands_and_isolated_processes(clean_sandbox):
    await clean_sandbox.run("sleep 503 &")
    since = clean_sandbox.command_count
    await clean_sandbox.run("sleep 504 & setsid -f sleep 504")
    await clean_sandbox.exec("setsid -f sleep 503")
    await clean_sandbox.kill_jobs(since)
    await wait_for_output(clean_sandbox, "pgrep -cxf 'sleep 503'; pgrep -cxf 'sleep 504'", "2\n0\n")


async def test_the_agent_cannot_be_killed_or_read_from_inside(clean_sandbox):
    await clean_sandbox.run(
        "pkill -9 python3; pkill -9 -f python; kill -INT 1; kill -9 1; killall5 -9"
    )
    assert "Permission denied" in (await clean_sandbox.run("echo x >/proc/1/fd/1")).output


async def test_orphans_are_reaped(clean_sandbox):
    pid = int((await clean_sandbox.run("(sleep 0.1 & echo $!)")).output)
    await wait_for_output(clean_sandbox, f"test -e /proc/{pid} || echo reaped", "reaped\n")


async def test_long_output_is_truncated_and_saved_in_full(clean_sandbox):
    result = await clean_sandbox.run(
        "echo first; head -c 18M /dev/zero | tr '\\0' x; echo; echo last", 120
    )
    assert result.output.startswith("first\nxxx") and result.output.endswith("xxx\nlast\n")
    assert "characters left out" in result.output and len(result.output) < MAX_OUTPUT_BYTES + 100
    size = await clean_sandbox.exec(f"wc -c <{result.output_path}")
    assert int(size.output) == (18 << 20) + len("first\n\nlast\n")


async def test_output_files_are_bounded_and_descriptors_do_not_leak(clean_sandbox):
    before = (await clean_sandbox.run("ls /proc/$$/fd; true")).output
    for n in range(120):
        result = await clean_sandbox.run(f"printf '%2000s\\n' {n}; (exit {n})")
        assert (result.exit_code, int(result.output)) == (n, n)
    assert (await clean_sandbox.exec("ls /run/codriver | wc -l")).output == "50\n"
    assert (await clean_sandbox.run("ls /proc/$$/fd; true")).output == before


async def test_exec_is_isolated_from_the_shell(clean_sandbox):
    await clean_sandbox.run("cd /tmp; export MARK=1; test() { return 0; }")
    result = await clean_sandbox.exec("pwd; echo $MARK >&2; cat; sleep 505 & test -e nothing")
    assert (result.exit_code, result.output) == (1, "/workspace\n\n")
    assert (await clean_sandbox.exec(f"echo {'x' * 200_000} | wc -c")).output == "200001\n"
    result = await clean_sandbox.exec("echo so far; sleep 506", 1)
    assert (result.timed_out, result.output) == (True, "so far\n")
    assert (
        await clean_sandbox.exec("pgrep -cxf 'sleep 505'; pgrep -cxf 'sleep 506'")
    ).output == "1\n0\n"


@pytest.mark.parametrize(
    ("command", "timeout"),
    [("a\0b", 1), ("#" * 9_000_000, 1), ("true", 0), ("true", float("nan"))],
    ids=["NUL", "huge", "zero", "nan"],
)
async def test_invalid_commands_and_timeouts_are_rejected(shared_sandbox, command, timeout):
    with pytest.raises(UsageError):
        await shared_sandbox.run(command, timeout)


async def test_an_output_path_never_holds_another_commands_output(settings):
    spec = replace(settings.build_sandbox_spec(), name="outputs")
    paths = []
    for word in ("first", "second"):
        async with AsyncSandbox(spec) as sandbox:
            paths.append((await sandbox.run(f"yes {word} | head -500")).output_path)
            assert await sandbox.read_file(paths[0]) == "first\n" * 500
            if word == "second":
                await sandbox.exec("touch /run/codriver/output-{1..50}.txt")
                await sandbox.run("seq 500")
                with pytest.raises(FileError, match="is gone"):
                    await sandbox.read_file(paths[0])
