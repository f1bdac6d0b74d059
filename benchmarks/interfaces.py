"""Each feature through each interface, small and large: python -m benchmarks.interfaces [NAME ...]

The model is scripted and instant. The users' clients share this process with the room, and the chat
servers are those of the tests, on loopback. Their rate limits are lifted, except for `stops`.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, closing
from itertools import count
from pathlib import Path
from time import perf_counter

import pexpect

from codriver import Sandbox, run_task
from codriver.bridge import config
from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore, read_entries
from codriver.sandbox.backends.podman.client import Podman
from tests.conformance.adapter.conformance import give_task, grant_ai, wait_for_success
from tests.support import stages, web
from tests.support.process import COMMAND, build_environment, codriver, remove_persistent_sandboxes
from tests.support.scripted import ScriptedModel, make_shell_call
from tests.support.servers import ChatUser
from tests.support.waiting import wait_until

ROUNDS = 3
IMAGE = config.load().image
serial = count()


class CommandLineInterface:
    """Every task starts Python and an ephemeral sandbox."""

    def __init__(self, model, home):
        self.model, self.home = model, home

    async def task(self, text):
        self.command("run", text)

    def command(self, *args, input=""):
        done = codriver(*args, home=self.home, model=self.model, input=input)
        assert done.returncode == 0, done


class PythonInterface:
    def __init__(self, model, sandbox):
        self.model, self.sandbox = model, sandbox

    async def task(self, text):
        result = run_task(text, self.sandbox, self.model.name, self.model.url)
        assert result.succeeded, result

    async def before_undo(self):
        self.snapshot_id = self.sandbox.snapshot()

    async def undo(self):
        assert self.sandbox.restore(self.snapshot_id)


class RoomInterface:
    """The time runs until the owner's own client has the answer."""

    def __init__(self, model, owner):
        self.model, self.owner = model, owner

    async def send_message(self, line, answer):
        self.owner.clear_messages()
        await self.owner.send_message(line)
        deadline = perf_counter() + 20
        while not self.owner.count(answer):
            assert perf_counter() < deadline, (line, self.owner.public, self.owner.private)
            await asyncio.sleep(0.002)

    async def task(self, text):
        await self.send_message(f"!ai !{text}", "done (step")

    async def ask(self, text):
        await self.send_message(f"!ai {text}", "ai, to ")

    async def before_undo(self):
        """A room takes its own checkpoints."""

    async def undo(self):
        await self.send_message("!undo", "undo by ")


class TerminalUser(ChatUser):
    """`codriver join`, at a terminal."""

    def __init__(self, client):
        super().__init__()
        self.terminal = client.child_fd
        asyncio.get_running_loop().add_reader(self.terminal, self.read)

    def read(self):
        try:
            shown = os.read(self.terminal, 1 << 16).decode("latin-1")
            self.public[:] = ["".join(self.public) + shown]
        except OSError:
            # The client has exited. The waiter's timeout reports its last output.
            asyncio.get_running_loop().remove_reader(self.terminal)

    async def send_message(self, text):
        """Pastes the text, and presses Enter."""
        os.write(self.terminal, f"\x1b[200~{text}\x1b[201~\r".encode())


@asynccontextmanager
async def open_command_line(directory):
    with ScriptedModel() as model:
        yield CommandLineInterface(model, directory)


@asynccontextmanager
async def open_python(directory):
    with ScriptedModel() as model, Sandbox(home=directory) as sandbox:
        yield PythonInterface(model, sandbox)


def create_stage_opener(stage_class):
    @asynccontextmanager
    async def open_interface(directory):
        async with stage_class.open(directory, IMAGE) as stage:
            interface = RoomInterface(stage.model, stage.owner)
            await interface.send_message("!grant ai", "granted the AI")
            yield interface

    return open_interface


@asynccontextmanager
async def open_terminal(directory):
    async with stages.WebStage.open(directory, IMAGE) as stage:
        variables = build_environment(directory, TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1")
        with pexpect.spawn(
            COMMAND, ["join", web.issue_owner_link(stage.room)], env=variables
        ) as client:
            interface = RoomInterface(stage.model, TerminalUser(client))
            try:
                await interface.owner.wait_for_message(">")
                await interface.send_message("!grant ai", "granted the AI")
                yield interface
            finally:
                asyncio.get_running_loop().remove_reader(client.child_fd)


INTERFACES = {
    "command line": open_command_line,
    "Python": open_python,
    "web": create_stage_opener(stages.WebStage),
    "terminal": open_terminal,
    "IRC": create_stage_opener(stages.IrcStage),
    "Matrix": create_stage_opener(stages.MatrixStage),
    "hack-house": create_stage_opener(stages.HackHouseStage),
}
RATE_LIMITED_STAGES = {
    "web": stages.WebStage,
    "IRC": stages.StrictIrcStage,
    "Matrix": stages.StrictMatrixStage,
    "hack-house": stages.HackHouseStage,
}


async def measure_after_pause(feature, interface, size):
    """Pause first, as a user would, so that the last task's checkpoint is not measured."""
    await asyncio.sleep(0.25)
    return await feature(interface, size)


async def measure_seconds(work):
    started_at = perf_counter()
    await work
    return perf_counter() - started_at


async def measure_task(interface, commands, text="see to it"):
    interface.model.add_replies(
        [make_shell_call(command) for command in commands], "DONE: it is seen to"
    )
    return await measure_seconds(interface.task(text))


async def measure_model_latency(interface, size):
    arrived = []
    interface.model.add_replies(
        lambda body: arrived.append(perf_counter()) or make_shell_call("cd ."), "DONE: it is so"
    )
    started_at = perf_counter()
    await interface.task("see to it " * (size // 10))
    return arrived[0] - started_at


async def measure_commands(interface, size):
    return await measure_task(interface, [f"touch file{next(serial)}" for _ in range(size)])


async def measure_output(interface, size):
    return await measure_task(interface, [f"seq {size}"])


async def measure_question(interface, size):
    interface.model.add_replies("A word or two. " * (size // 15))
    return await measure_seconds(interface.ask("why?"))


async def measure_undo(interface, size):
    await interface.before_undo()
    await measure_task(interface, [f"mkdir made && touch made/{{1..{size}}}"])
    return await measure_seconds(interface.undo())


# Each with its small size, and the method that an interface needs for it.
FEATURES = {
    "task of {} characters reaches the model": (measure_model_latency, 30, "task"),
    "task of {} commands": (measure_commands, 2, "task"),
    "task that prints {} lines": (measure_output, 10_000, "task"),
    "question, answered in {} characters": (measure_question, 150, "ask"),
    "undo of {} new files": (measure_undo, 100, "undo"),
}


async def measure_features(open_interface, directory):
    """Median seconds by row."""
    async with open_interface(directory) as interface:
        await measure_task(interface, ["cd ."])
        return {
            label.format(f"{size:,}"): statistics.median(
                [await measure_after_pause(feature, interface, size) for _ in range(ROUNDS)]
            )
            for label, (feature, small, method) in FEATURES.items()
            for size in (small, 10 * small)
            if hasattr(interface, method)
        }


async def measure_stop(stage_class, directory):
    """Seconds from `!stop` to the task's end, and to its verdict in the channel."""
    async with stage_class.open(directory, IMAGE) as stage:
        await grant_ai(stage)
        flood = make_shell_call("seq 10000; touch flooded; while seq 10000; do sleep 0.1; done")
        task = await give_task(stage, make_shell_call("seq 10000"), flood)
        await wait_for_success(stage, "test -e flooded")
        await asyncio.sleep(1)
        started_at = perf_counter()
        await stage.owner.send_message("!stop")
        await wait_until(lambda: not stage.room.state.tasks, "the stop")
        ended = perf_counter() - started_at
        await stage.owner.wait_for_message(f"{task} ✘ stopped")
        assert not stage.owner.count("codriver is back"), "the server disconnected the bot"
        return ended, perf_counter() - started_at


def measure_interleaved(*functions, rounds=5):
    """Median seconds of each. They are interleaved, so that load affects all equally."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for work, taken in zip(functions, times, strict=True):
            started_at = perf_counter()
            work()
            taken.append(perf_counter() - started_at)
    return [statistics.median(taken) for taken in times]


def run_process(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout.strip()


def run_bare_podman():
    podman = Podman()
    name = run_process(*podman.build_argv("run", "-d", "--network=none", IMAGE, "sleep", "600"))
    try:
        run_process(*podman.build_argv("exec", name, "true"))
    finally:
        run_process(*podman.build_argv("rm", "-f", "-t", "0", name))


def extend_log(interface, tasks):
    """Runs one real task in a room, and copies its events until the log holds that many."""
    interface.model.add_replies(
        make_shell_call("seq 20"), make_shell_call("touch file"), "DONE: it is seen to"
    )
    interface.command("chat", input="/grant ai see to it\n")
    events = [entry.event for entry in read_entries(interface.home, "main") if entry.task]
    assert any(isinstance(event, e.TaskEnded) for event in events)
    with closing(EventStore(interface.home, "main")) as store:
        event_log = EventLog(store)
        for number in range(2, tasks + 1):
            for event in events:
                event_log.record_event(event, number)


def measure_ratios(directory):
    """Rows of (what, what it is held against, its seconds, those seconds, the goal's ratio)."""
    with ScriptedModel() as model:
        small, large = (
            CommandLineInterface(model, directory / "small"),
            CommandLineInterface(model, directory / "large"),
        )

        def run():
            model.add_replies(make_shell_call("cd ."), "DONE: it is seen to")
            small.command("run", "see to it")

        floor = (sys.executable, "-c", "import argparse, asyncio")
        times = measure_interleaved(
            lambda: run_process(COMMAND, "--help"), lambda: run_process(*floor), rounds=11
        )
        yield "`codriver --help`", "`python -c 'import argparse, asyncio'`", *times, 3
        yield (
            "`codriver run`",
            "`podman run`, one exec, removal",
            *measure_interleaved(run, run_bare_podman),
            2,
        )
        try:
            extend_log(small, 300)
            extend_log(large, 3000)
            for what, name in (("`codriver report`", "report"), ("restart and exit", "chat")):
                functions = (
                    lambda interface=interface, name=name: interface.command(name)
                    for interface in (large, small)
                )
                yield (
                    f"{what}, 3,000 tasks",
                    "300 tasks",
                    *measure_interleaved(*functions, rounds=ROUNDS),
                    10,
                )
        finally:
            remove_persistent_sandboxes(small.home)
            remove_persistent_sandboxes(large.home)


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)


def format_milliseconds(seconds):
    return "-" if seconds is None else f"{seconds * 1000:,.0f}"


def main(names):
    known = [*INTERFACES, "stops", "goals"]
    if unknown := set(names) - set(known):
        sys.exit(f"unknown: {', '.join(unknown)}; give any of {', '.join(known)}")
    names = names or known
    with tempfile.TemporaryDirectory() as root:
        # The commands keep their bytecode, as an installed program does.
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{root}/bytecode"}

        def run_in_new_directory(work, subject):
            return asyncio.run(work(subject, Path(tempfile.mkdtemp(dir=root))))

        if columns := {
            n: run_in_new_directory(measure_features, INTERFACES[n])
            for n in names
            if n in INTERFACES
        }:
            labels = max(columns.values(), key=len)
            print_table(
                [f"ms, median of {ROUNDS}", *columns],
                [
                    [row, *(format_milliseconds(times.get(row)) for times in columns.values())]
                    for row in labels
                ],
            )
        if "stops" in names:
            rows = []
            for name, stage_class in RATE_LIMITED_STAGES.items():
                ended, delivered = zip(
                    *(run_in_new_directory(measure_stop, stage_class) for _ in range(ROUNDS)),
                    strict=True,
                )
                rows.append(
                    [name, format_milliseconds(max(ended)), format_milliseconds(max(delivered))]
                )
            print_table(
                [f"ms after `!stop`, worst of {ROUNDS}", "task ended", "verdict seen"], rows
            )
        if "goals" in names:
            print_table(
                ["What", "ms", "Against", "ms", "Ratio", "Goal"],
                [
                    [
                        what,
                        format_milliseconds(ours),
                        against,
                        format_milliseconds(floor),
                        f"{ours / floor:.1f}",
                        f"at most {goal}",
                    ]
                    for what, against, ours, floor, goal in measure_ratios(Path(root))
                ],
            )


if __name__ == "__main__":
    main(sys.argv[1:])
