"""Times a REPL round trip, and `true` beside ten busy terminals, for codriver and its peers.

    python benchmarks/terminals.py [--openhands PYTHON]

PYTHON is an interpreter with openhands-tools installed. The peers run on the host, so only codriver
pays for a container. Each figure is a median, and every reply is checked.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

BUSY_COUNT = 10
WORKLOADS = {
    "logging": "while :; do echo request handled; sleep 0.05; done",
    "flooding": "yes a line of about forty characters of text",
}
Figures = dict[str, float]


def measure_milliseconds(operation: Callable[[int], object], count: int) -> float:
    samples = []
    for index in range(1, count + 1):
        start = time.perf_counter()
        operation(index)
        samples.append((time.perf_counter() - start) * 1000)
    return statistics.median(samples)


def measure_repl(send_line: Callable[[str, str], str], count: int) -> float:
    def exchange_line(index: int) -> None:
        expected = str(index * 1_000_003)
        output = send_line(f"{index} * 1_000_003", expected)
        assert expected in output, output

    return measure_milliseconds(exchange_line, count)


def measure_codriver(home: Path) -> Figures:
    from codriver.bridge.config import Settings
    from codriver.sandbox.session import AsyncSandbox

    sandbox = AsyncSandbox(Settings(home=home).build_sandbox_spec(None))
    with asyncio.Runner() as runner:
        run = runner.get_loop().run_until_complete

        def run_true(_: int) -> None:
            result = run(sandbox.start_command("true", "main", 20)).result
            assert result and result.exit_code == 0

        run(sandbox.start())
        try:
            run(sandbox.start_command("python3 -q", "repl", 20))
            figures = {
                "repl": measure_repl(
                    lambda line, _: run(sandbox.send_input("repl", f"{line}\n", 20)).output, 200
                )
            }
            for name, command in WORKLOADS.items():
                figures[f"true before {name}"] = measure_milliseconds(run_true, 200)
                for index in range(BUSY_COUNT):
                    run(sandbox.start_command(command, f"busy{index}", 0.05))
                figures[f"true while {name}"] = measure_milliseconds(run_true, 200)
                for index in range(BUSY_COUNT):
                    run(sandbox.terminals.close_terminal(f"busy{index}"))
            return figures
        finally:
            run(sandbox.close())


def measure_tmux(directory: Path) -> Figures:
    def run_tmux(*arguments: str) -> str:
        argv = ["tmux", "-S", str(directory / "tmux"), "-f", os.devnull, *arguments]
        return subprocess.run(argv, check=True, capture_output=True, text=True).stdout

    def wait_for_text(session: str, expected: str) -> str:
        """Polls with no sleep, which is tmux's best case."""
        while expected not in (screen := run_tmux("capture-pane", "-p", "-t", session)):
            pass
        return screen

    def send_line(line: str, expected: str, session: str = "repl") -> str:
        run_tmux("send-keys", "-t", session, line, "Enter")
        return wait_for_text(session, expected)

    def run_true(_: int) -> None:
        marker = os.urandom(4).hex()
        send_line(f"true; echo {marker}=$?", f"{marker}=0", "main")

    run_tmux("new", "-d", "-s", "repl", "python3 -q")
    try:
        run_tmux("new", "-d", "-s", "main", "bash --norc")
        wait_for_text("repl", ">>>")
        figures = {"repl": measure_repl(send_line, 50)}
        for name, command in WORKLOADS.items():
            figures[f"true before {name}"] = measure_milliseconds(run_true, 7)
            for index in range(BUSY_COUNT):
                run_tmux("new", "-d", "-s", f"busy{index}", command)
            figures[f"true while {name}"] = measure_milliseconds(run_true, 7)
            for index in range(BUSY_COUNT):
                run_tmux("kill-session", "-t", f"busy{index}")
        return figures
    finally:
        run_tmux("kill-server")


def measure_openhands(directory: Path) -> Figures:
    """Its tool does not detect a REPL's prompt, so a call lasts until the `timeout` it was given.

    Each line gets the shortest timeout, and is polled until the answer is there.
    """
    from openhands.tools.terminal import TerminalAction
    from openhands.tools.terminal.impl import TerminalExecutor

    executor = TerminalExecutor(str(directory))

    def send_line(line: str, expected: str, is_input: bool = True) -> str:
        output = executor(TerminalAction(command=line, is_input=is_input, timeout=0.001)).text
        for _ in range(100):
            if expected in output:
                break
            output += executor(TerminalAction(command="", is_input=True, timeout=0.001)).text
        return str(output)

    def run_true(_: int) -> None:
        assert executor(TerminalAction(command="true")).exit_code == 0

    try:
        figures = {"true before logging": measure_milliseconds(run_true, 10)}
        send_line("python3 -q", ">>>", is_input=False)
        return figures | {"repl": measure_repl(send_line, 10)}
    finally:
        executor.close()


def print_figures(system: str, figures: Figures) -> None:
    title = f"{system} (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)"
    lines = (f"{key}: {value:.2f} ms" for key, value in figures.items())
    print(title, *lines, sep="\n  ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openhands", metavar="PYTHON")
    parser.add_argument("--openhands-child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.openhands_child:
            print(json.dumps(measure_openhands(Path(name))))
            return
        print_figures("codriver", measure_codriver(Path(name)))
        print_figures("tmux", measure_tmux(Path(name)))
    if options.openhands:
        argv = [options.openhands, __file__, "--openhands-child"]
        print_figures("OpenHands", json.loads(subprocess.check_output(argv).splitlines()[-1]))


if __name__ == "__main__":
    main()
