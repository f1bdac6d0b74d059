"""The real commands, each in a process of its own."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from codriver.bridge.room.event_store import read_entries
from codriver.bridge.room.events import Member, Said
from tests.support import hackhouse, irc, web
from tests.support.process import COMMAND, build_environment, codriver
from tests.support.scripted import make_shell_call
from tests.support.servers import reserve_port
from tests.support.threaded_stages import DiscordStage, SlackStage
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/socket_adapter.py"
MAIN = "from codriver.bridge.cli.main import main; sys.exit(main())"


@asynccontextmanager
async def run_process(argv, settings, model, **variables):
    """Yields the file that its output goes to."""
    output = settings.home.with_name("output")
    variables = build_environment(
        settings.home, model, CODRIVER_PORT=str(reserve_port()), **variables
    )
    # A shell's background job inherits SIGINT as ignored, and Python then installs no handler.
    with output.open("w") as file:
        process = await asyncio.create_subprocess_exec(
            "env",
            "--default-signal=INT",
            *argv,
            env=variables,
            cwd=output.parent,
            stdout=file,
            stderr=file,
        )
    try:
        yield output
    finally:
        print(output.read_text())
        process.send_signal(signal.SIGINT)
        await process.wait()
    assert "Traceback" not in output.read_text()


async def test_one_process_serves_rooms_that_share_nothing(tmp_path, settings, model):
    async with AsyncExitStack() as stack:
        ircd = irc.IrcServer(tmp_path, ["alice", "codriver"], burst=1000)
        house = hackhouse.FakeServer(tmp_path, tls=False)
        red, blue = irc.IrcUser(ircd, "#red", "al", "alice"), hackhouse.HackHouseUser(house, "al")
        for server, user in ((ircd, red), (house, blue)):
            stack.push_async_callback(server.stop)
            await server.start()
            stack.push_async_callback((await user.connect()).close)
        (tmp_path / "secret").write_text(f"\ufeff{hackhouse.PASSWORD}\r\n\r\n")
        (tmp_path / "codriver.toml").write_text(f"""
            [[irc]]
            room = "red"
            server = "127.0.0.1:{ircd.tls_port}"
            certificate = "{ircd.cert}"
            channel = "#red"
            owner = "alice"
            password_env = "RED"
            lines_per_second = 100

            [[hackhouse]]
            room = "blue"
            server = "127.0.0.1:{house.port}"
            tls = false
            owner = "al"
            password_file = "secret"
        """)
        output = await stack.enter_async_context(
            run_process([COMMAND, "--config", "codriver.toml"], settings, model, RED=irc.PASSWORD)
        )
        await red.wait_for_message("codriver is here")
        await blue.wait_for_message("codriver is here")
        model.add_replies(make_shell_call("touch red.txt"), "DONE: made red.txt")
        await red.send_message("!grant ai make red.txt")
        await red.wait_for_message("task 1 ✔")
        await blue.send_message("!status")
        await blue.wait_for_message("AI: not granted")
        model.add_replies(
            make_shell_call("test ! -e red.txt && touch blue.txt"), "DONE: made blue.txt"
        )
        await blue.send_message("!grant ai make blue.txt -- check: test -e blue.txt")
        await blue.wait_for_message("task 1 ✔✔")

        links = web.LINK.findall(output.read_text())
        for link, name in zip(links, ("red", "blue"), strict=True):
            assert not any(link.partition("#")[2] in line for line in red.public + blue.public)
            async with web.connect_member(link) as watcher:
                assert watcher.status["room"] == name


async def test_irc_from_flags_with_a_nick_that_is_taken(tmp_path, settings, model):
    server = irc.IrcServer(tmp_path, ["alice"])
    try:
        await server.start()
        owner = await irc.IrcUser(server, "#team", "bot", "alice").connect()
        flags = f"irc --server 127.0.0.1:{server.port} --channel #team --nick bot --no-tls".split()
        async with run_process([COMMAND, *flags], settings, model, CODRIVER_IRC_OWNER="alice"):
            await owner.wait_for_message("codriver is here")
            await owner.send_message("bot_: grant ai")
            await owner.wait_for_message("alice granted the AI")
        await owner.close()
    finally:
        await server.stop()


@pytest.mark.parametrize("Stage", [DiscordStage, SlackStage])
async def test_a_threaded_network_from_flags(Stage, settings, model, monkeypatch):
    stage = Stage()
    stage.server = Stage.StandIn()
    stage.owner = owner = await stage.connect_user("alice")
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in stage.build_table().items()]
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    redirect = Stage.redirect_sdk
    script = (
        f"import sys, pytest; from {redirect.__module__} import {redirect.__name__} as redirect\n"
        f"redirect(pytest.MonkeyPatch(), {stage.server.port})\n{MAIN}"
    )
    argv = [sys.executable, "-c", script, Stage.network, *flags]
    model.add_replies(make_shell_call("touch made.txt"), "DONE: made made.txt")
    try:
        await stage.server.start()
        async with run_process(argv, settings, model, **Stage.tokens) as output:
            await owner.wait_for_message("codriver is here")
            await owner.send_message("!grant ai make made.txt -- check: test -e made.txt")
            await owner.wait_for_message("task 1 ✔✔ verified")
    finally:
        await stage.server.stop()
    assert not any(text in output.read_text() for text in ("Unclosed", *Stage.tokens.values()))


async def test_the_example_adapter(tmp_path, settings, model):
    model.add_replies(make_shell_call("touch made.txt"), "DONE: made made.txt")
    async with run_process([sys.executable, EXAMPLE, "room.sock"], settings, model) as output:
        await wait_until(lambda: "connected" in output.read_text(), output.read_text)
        reader, writer = await asyncio.open_unix_connection(tmp_path / "room.sock")
        async with asyncio.timeout(60):
            await reader.readuntil(b"codriver is here")
            writer.write(b"!grant ai make made.txt -- check: test -e made.txt\n")
            await reader.readuntil("task 1 ✔✔ verified".encode())
            writer.write(b"!report\n")
            await reader.readuntil(b"The record of main")
        writer.close()


NEW_ADAPTER = """
import asyncio
from typing import Annotated

from codriver.bridge.adapters.connector import Connector
from codriver.bridge.adapters.options import AdapterOptions, Flag
from codriver.bridge.room.events import Member

print("stdout adapter imported")


class Options(AdapterOptions, frozen=True, kw_only=True):
    owner: Annotated[str, Flag("NAME", "the only member")]
    first_line: Annotated[str, Flag("TEXT", "what the owner sends")]
    prefix: Annotated[str, Flag("TEXT", "what starts each output line")] = ""


class Adapter(Connector):
    def __init__(self, options):
        super().__init__("stdout", "standard output", options.room)
        self.options = options

    async def connect(self, stack):
        self.audience.set()

    async def listen(self):
        await self.hear(Member("stdout:1", self.options.owner), self.options.first_line)
        await asyncio.Future()

    async def send(self, text, entry=None):
        print(self.options.prefix + text, flush=True)
"""


async def test_an_adapter_is_one_file_and_one_registry_line(tmp_path, settings, model):
    package = tmp_path / "source/codriver"
    shutil.copytree(ROOT / "src/codriver", package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "bridge/adapters/stdout.py").write_text(NEW_ADAPTER)
    with (package / "bridge/adapters/registry.py").open("a") as registry:
        registry.write('NETWORK_ADAPTERS["stdout"] = AdapterEntry("standard output", ".stdout")')
    main = f"import sys; sys.path.insert(0, {str(package.parent)!r})\n{MAIN}"
    command = [sys.executable, "-c", main]

    help_text = subprocess.check_output([*command, "--help"], text=True)
    assert "open the room on standard output" in help_text and "imported" not in help_text
    assert "--first-line TEXT" in subprocess.check_output([*command, "stdout", "-h"], text=True)
    assert "--first-line" in subprocess.check_output([*command, "--completion=bash"], text=True)

    (tmp_path / "codriver.toml").write_text('[[stdout]]\nprefix = "from-table: "')
    argv = [*command, "stdout", "--config", "codriver.toml", "--first-line", "from-flag"]
    async with run_process(argv, settings, model, CODRIVER_STDOUT_OWNER="from-variable") as output:
        await wait_until(
            lambda: "from-table: codriver is here" in output.read_text(), output.read_text
        )
    events = [entry.event for entry in read_entries(settings.home, "main")]
    assert Said(Member("stdout:1", "from-variable"), "from-flag") in events


IRC = "irc --server 127.0.0.1:1 --channel #a --owner alice"


@pytest.mark.parametrize(
    ("command", "remediation"),
    [
        ("irc --server 127.0.0.1:1 --channel #a", "`owner`"),
        (f"{IRC} --channel team", "give one like '#team'"),
        (f"{IRC} --server ircs://127.0.0.1", "give HOST:PORT"),
        (f"{IRC} --password hunter2", "unrecognized arguments"),
        (f"{IRC} --password-file absent", "cannot read password_file"),
        (f"{IRC} --certificate absent", "cannot read a PEM certificate"),
        ("hackhouse --server 127.0.0.1:1 --owner alice", "set CODRIVER_HACKHOUSE_PASSWORD"),
        ("matrix --homeserver http://127.0.0.1:1 --user bot --owner @a:b", "@name:example.org"),
    ],
)
def test_wrong_settings_name_the_remediation(tmp_path, command, remediation):
    ended = codriver(*command.split(), home=tmp_path, cwd=tmp_path)
    assert ended.returncode == 2 and remediation in ended.stderr and "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    ("module", "command", "requirement"),
    [
        ("irctokens", IRC, "irctokens"),
        ("discord", "discord --channel 1 --owner 2", "discord-py"),
        ("slack_sdk", "slack --channel 1 --owner 2", "slack-sdk"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, module, command, requirement):
    without = f"import sys; sys.modules[{module!r}] = None\n"
    argv = [sys.executable, "-c", without + MAIN, *command.split()]
    ended = subprocess.run(argv, env=build_environment(tmp_path), capture_output=True, text=True)
    assert ended.returncode == 2 and f"'{requirement}>=" in ended.stderr.partition("pip install")[2]
