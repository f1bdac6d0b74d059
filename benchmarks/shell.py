"""Compares the shell with bare podman (the floor) and with peer libraries.

    python -m venv /tmp/peers && /tmp/peers/bin/pip install . mini-swe-agent swe-rex aiohttp pexpect
    /tmp/peers/bin/python benchmarks/shell.py [PART...]

A part is `floors`, `peers` or a name in FIGURES without `measure_`; by default all run.
A peer that is not installed is named as such. swe-rex's server runs on this host, over loopback,
which spares it a container.
"""

import asyncio
import os
import pty
import resource
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from codriver import Sandbox, open_sandbox
from codriver.bridge import config
from codriver.sandbox.backends.podman.client import Podman

IMAGE = config.load().image
SEQ = "seq 1 1000000"
SIGNAL_IGNORING_COMMAND = "trap '' INT TERM; setsid -f sleep 700; sleep 700 | sleep 700"
FILE = os.urandom(5_000_000).hex()
podman = Podman()


def measure_ms(work, rounds=1):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append((time.perf_counter() - started) * 1000)
    return median(times)


def run_podman(*args, **options):
    return subprocess.run(
        podman.build_argv(*args), check=True, capture_output=True, **options
    ).stdout


def start_plain_container():
    return run_podman("run", "-d", "--network=none", IMAGE, "sleep", "600").decode().strip()


def remove_container(name):
    run_podman("rm", "--force", "--time=0", name)


@contextmanager
def open_terminal(name):
    """A bare `podman exec -it`, with an end marker and nothing else."""
    master, slave = pty.openpty()
    argv = podman.build_argv("exec", "-it", name, "bash", "--norc", "--noediting")
    process = subprocess.Popen(argv, stdin=slave, stdout=slave, stderr=slave)

    def run(command):
        os.write(master, f"{command}; echo END$?\n".encode())
        seen = b""
        while b"END0" not in seen:
            seen = seen[-4:] + os.read(master, 1 << 16)

    os.read(master, 1000)
    yield run
    os.write(master, b"exit\n")
    process.wait()


@contextmanager
def open_pipe(name):
    """A bare `podman exec -i`, which writes the file and sends it back."""
    argv = podman.build_argv("exec", "-i", name, "bash", "-c")
    script = f"while read -r _; do head -c {len(FILE)} >f; cat f; done"
    with subprocess.Popen(
        [*argv, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:

        def round_trip():
            process.stdin.write(b"\n" + FILE.encode())
            process.stdin.flush()
            assert process.stdout.read(len(FILE)).decode() == FILE

        yield round_trip


@contextmanager
def open_mini_swe_agent(name):
    os.environ["MSWEA_SILENT_STARTUP"] = "1"
    from minisweagent.environments.docker import DockerEnvironment

    class InOurContainer(DockerEnvironment):
        def _start_container(self):
            self.container_id = name

        def cleanup(self):
            pass

    environment = InOurContainer(image=IMAGE, executable="podman")
    yield lambda command: environment.execute({"command": command})["output"], None


@contextmanager
def open_replwrap(name):
    import pexpect
    from pexpect.replwrap import REPLWrapper

    program, *args = podman.build_argv("exec", "-it", name, "bash", "--norc", "--noediting")
    child = pexpect.spawn(program, args, encoding="utf-8", echo=False)
    child.expect_exact("# ")
    child.sendline("stty -echo")
    shell = REPLWrapper(child, "# ", "PS1='{0}'; PS2='{1}'")
    yield lambda command: shell.run_command(command, timeout=10), None
    child.close()


@contextmanager
def open_swe_rex(_):
    from swerex.runtime import abstract as rex
    from swerex.runtime.remote import RemoteRuntime

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = os.urandom(16).hex()
    argv = [sys.executable, "-m", "swerex.server", "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/f"
        server = stack.enter_context(subprocess.Popen([*argv, "--auth-token", token], **quiet))
        stack.callback(server.terminate)
        wait = stack.enter_context(asyncio.Runner()).run
        runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token=token)
        runtime.logger.disabled = True
        wait(runtime.wait_until_alive(timeout=30))
        wait(runtime.create_session(rex.CreateBashSessionRequest(startup_timeout=10)))

        def round_trip():
            wait(runtime.write_file(rex.WriteFileRequest(path=path, content=FILE)))
            assert wait(runtime.read_file(rex.ReadFileRequest(path=path))).content == FILE

        def run(command):
            return wait(runtime.run_in_session(rex.BashAction(command=command, timeout=10))).output

        yield run, round_trip


def measure_peer(peer, name):
    try:
        with peer(name) as (run, round_trip):
            row = [
                measure_ms(lambda: run("true"), 15),
                "over 10 s",
                round_trip and measure_ms(round_trip, 3),
            ]
            row[1] = measure_seq(run) or row[1]
            return row
    except ImportError:
        return ["not installed"] * 3


def measure_seq(run):
    started = time.perf_counter()
    try:
        output = run(SEQ)
    except Exception:
        if time.perf_counter() - started < 10:
            raise
        return None
    elapsed = (time.perf_counter() - started) * 1000
    assert output.split()[-1] == "1000000"
    return elapsed


PEERS = {
    "mini-swe-agent": open_mini_swe_agent,
    "swe-rex": open_swe_rex,
    "pexpect replwrap": open_replwrap,
}


def print_comparison(sandbox, peers):
    def round_trip():
        sandbox.write_file("f", FILE)
        assert sandbox.read_file("f") == FILE

    name = start_plain_container()
    try:
        rows = {
            "codriver": [
                measure_ms(lambda: sandbox.run("true"), 500),
                measure_ms(lambda: sandbox.run(SEQ), 5),
            ]
        }
        with open_terminal(name) as run:
            floor = [measure_ms(lambda: run("true"), 500), measure_ms(lambda: run(SEQ), 5)]
        rows["codriver"].append(measure_ms(round_trip, 7))
        with open_pipe(name) as bare:
            rows["Floor: an open `podman exec`"] = [*floor, measure_ms(bare, 7)]
        rows["Floor: a new `podman exec`"] = [
            measure_ms(lambda: run_podman("exec", name, "true"), 7),
            None,
            None,
        ]
        rows |= {title: measure_peer(peer, name) for title, peer in peers.items()}
    finally:
        remove_container(name)
    print(
        f"\n| Median, in ms | `true` | `{SEQ}` | 10 MB file, written and read |\n|---|---|---|---|"
    )
    for title, row in rows.items():
        cells = (f"{cell:.1f}" if isinstance(cell, float) else cell or "" for cell in row)
        print(f"| {title} | {' | '.join(cells)} |")


def measure_large_output(sandbox):
    def get_peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    def time_output(megabytes):
        command = f"yes $(printf %099d 0) | head -c {megabytes}MB"
        return measure_ms(lambda: sandbox.run(command)) / 1000

    Path("/proc/self/clear_refs").write_text("5")
    before = get_peak_megabytes()
    small, large = time_output(50), time_output(200)
    growth = get_peak_megabytes() - before
    return f"{small:.1f} s and {large:.1f} s; peak memory grows by {growth:.0f} MB"


def measure_first_result(_):
    ours, floors = [], []
    for _ in range(5):
        with ExitStack() as stack:

            def start_and_exec():
                name = start_plain_container()
                stack.callback(remove_container, name)
                run_podman("exec", name, "true")

            ours.append(measure_ms(lambda: stack.enter_context(Sandbox()).run("true")))
            floors.append(measure_ms(start_and_exec))
    return f"{median(ours):.0f} ms; `podman run` and one exec take {median(floors):.0f} ms"


def measure_timeout(sandbox):
    late = measure_ms(lambda: sandbox.run(SIGNAL_IGNORING_COMMAND, timeout=0.2), 5) - 200
    assert sandbox.exec("pgrep -cx sleep").output == "0\n"
    return f"{late:.0f} ms"


def measure_cancellation(_):
    async def cancel():
        async with open_sandbox() as sandbox:
            task = asyncio.create_task(sandbox.run(SIGNAL_IGNORING_COMMAND))
            await sandbox.exec("until (($(pgrep -cx sleep) == 3)); do :; done")
            started = time.perf_counter()
            task.cancel()
            await asyncio.wait([task])
            assert (await sandbox.exec("pgrep -cx sleep")).output == "0\n"
            return (time.perf_counter() - started) * 1000

    return f"{asyncio.run(cancel()):.0f} ms"


def measure_soak(sandbox):
    def count_descriptors():
        return len(os.listdir("/proc/self/fd")) + int(sandbox.run("ls /proc/$$/fd | wc -l").output)

    before, times, wrong = count_descriptors(), [], 0
    sandbox.run("code() { return $1; }")
    for number in range(10_000):
        started = time.perf_counter()
        result = sandbox.run(f"echo {number}; code {number % 256}")
        times.append((time.perf_counter() - started) * 1000)
        wrong += (result.exit_code, result.output) != (number % 256, f"{number}\n")
    return (
        f"{wrong} wrong; first thousand {median(times[:1000]):.2f} ms each, last thousand"
        f" {median(times[-1000:]):.2f} ms; {count_descriptors() - before} descriptors leaked"
    )


def measure_concurrency(_):
    with ThreadPoolExecutor(20) as pool:
        started = time.perf_counter()
        sandboxes = list(pool.map(lambda _: Sandbox(), range(20)))
        try:
            codes = list(pool.map(lambda n: sandboxes[n].run(f"(exit {n})").exit_code, range(20)))
            seconds = time.perf_counter() - started
        finally:
            list(pool.map(Sandbox.close, sandboxes))
    return f"{sum(code == n for n, code in enumerate(codes))} right, in {seconds:.1f} s"


def measure_exec(sandbox):
    return f"{measure_ms(lambda: sandbox.exec('true'), 100):.1f} ms"


def measure_input_detection(sandbox):
    return f"{measure_ms(lambda: sandbox.run('read -p Name:'), 3):.0f} ms"


FIGURES = {
    measure_large_output: "50 MB and 200 MB of output",
    measure_exec: "`Sandbox.exec('true')`",
    measure_first_result: "`Sandbox()` to the first result",
    measure_timeout: "From a timeout until every process is gone",
    measure_cancellation: "From a stop until every process is gone",
    measure_input_detection: "Noticing a wait for input",
    measure_soak: "10,000 commands in one shell",
    measure_concurrency: "20 sandboxes at once",
}


def main(names):
    with tempfile.TemporaryDirectory() as home:
        os.environ["CODRIVER_HOME"] = home
        with Sandbox() as sandbox:
            sandbox.run("true")
            print("| Work | Result |\n|---|---|")
            for figure, title in FIGURES.items():
                if not names or figure.__name__.removeprefix("measure_") in names:
                    print(f"| {title} | {figure(sandbox)} |", flush=True)
            if not names or {"floors", "peers"} & set(names):
                print_comparison(sandbox, PEERS if not names or "peers" in names else {})


if __name__ == "__main__":
    main(sys.argv[1:])
