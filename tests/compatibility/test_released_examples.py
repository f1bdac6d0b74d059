"""The programs in the manual of release 0.1.0 (e43cd11) still run. Never edit the copies."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

from tests.support.process import COMMAND, build_environment
from tests.support.scripted import make_shell_call
from tests.support.waiting import wait_until

EXAMPLES = Path(__file__).with_name("released-examples")
SORT_REPLIES = [make_shell_call("sort -u hosts.txt > unique.txt"), "DONE: sorted"]


@pytest.fixture
async def start_process(settings, model):
    processes = []

    async def start_process(*argv, **variables):
        variables = build_environment(settings.home, model, **variables)
        processes.append(
            await asyncio.create_subprocess_exec(
                "env", "--default-signal=INT", *argv, env=variables, stdout=PIPE
            )
        )
        return processes[-1]

    yield start_process
    for process in processes:
        if process.returncode is None:
            process.send_signal(2)
            await process.wait()


@pytest.mark.parametrize(
    ("name", "replies", "expected"),
    [
        (
            "python_api",
            SORT_REPLIES * 2,
            "verified ['/workspace/unique.txt']\nhosts.txt\nverified after TurnStarted\n",
        ),
        (
            "automation",
            [make_shell_call("cat notes.txt"), "DONE: 8443"],
            "1 notes.txt\n\ndone 8443\n",
        ),
        ("sandbox", [], "None True /workspace/scan 80\n\n/workspace\n\n"),
    ],
)
async def test_python_examples(start_process, model, name, replies, expected):
    model.add_replies(*replies)
    process = await start_process(
        sys.executable, EXAMPLES / f"{name}.py.txt", CODRIVER_REVIEW="off"
    )
    assert (await process.communicate())[0].decode() == expected


async def test_socket_adapter_example(start_process, model, tmp_path):
    model.add_replies(make_shell_call("touch a"), "DONE: created")
    path = tmp_path / "room.sock"
    await start_process(sys.executable, EXAMPLES / "socket_adapter.py.txt", path)
    await wait_until(path.exists)
    reader, writer = await asyncio.open_unix_connection(path)
    writer.write(b"!grant ai create a -- check: test -e a\n")
    await reader.readuntil(b"verified")
    writer.write(b"!report\n")
    await reader.readuntil(b"Activity record")
    writer.close()


async def test_web_api_example(start_process, model):
    model.add_replies(make_shell_call("touch a"), "DONE: created")
    server = await start_process(COMMAND, "--port=0")
    await server.stdout.readuntil(b"(keep it to yourself): ")
    link = (await server.stdout.readline()).decode().strip()
    client = await asyncio.create_subprocess_exec(COMMAND, "join", link, stdin=PIPE, stdout=PIPE)
    await client.communicate(b"/grant ai\n")
    task = "create a\ncheck: test -e a"
    script = await start_process(
        sys.executable, EXAMPLES / "web_api.py.txt", task, CODRIVER_LINK=link
    )
    assert (await script.communicate())[0].decode() == "exit=0\n\nverified: created\n"
