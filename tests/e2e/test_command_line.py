"""The installed command and the Python API, on real podman with a scripted model."""

import json
import signal
import socket
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pexpect
import pytest

from codriver import Sandbox, UsageError, run_task
from codriver.sandbox.backends.podman.backend import HOME_LABEL, PodmanBackend
from codriver.sandbox.protocol import SandboxSpec
from tests.support.process import COMMAND, build_environment, codriver
from tests.support.scripted import make_shell_call, make_tool_call

ROOT = Path(__file__).parents[2]


@pytest.fixture
def home(settings):
    return settings.home


def list_containers(home, *filters):
    listed = subprocess.check_output(["podman", "ps", "--format=json", *filters], text=True)
    label = PodmanBackend(SandboxSpec(image="", home=home)).labels[HOME_LABEL]
    return [c for c in json.loads(listed) if (c["Labels"] or {}).get(HOME_LABEL) == label]


def test_chat_shows_each_step_and_keeps_its_sandbox(home, model):
    model.add_replies(
        make_tool_call("write_file", path="p/notes.txt", content="hi\n"),
        make_shell_call("ls p"),
        "DONE: made",
    )
    lines = "\ufeff/grant ai\r\n\r\n/ai !write p/notes.txt, then list p\r\ncheck: grep hi p/*\r\n"
    process = codriver("chat", home=home, model=model, input=lines)
    assert process.returncode == 0, process.stderr
    assert "step 2/50\n$ ls p\n│ notes.txt\nexit=0\n" in process.stdout
    assert "verified" in process.stdout and "\x1b" not in process.stdout
    assert list_containers(home, "--all") and not list_containers(home)

    model.add_replies(make_shell_call("cat p/notes.txt"), "DONE: hi")
    second_process = codriver("chat", home=home, model=model, input="/ai !show the notes\n/report")
    room, _, report = second_process.stdout.partition("task 2 ✔ done")
    assert "│ hi\nexit=0" in room and "write p/notes.txt" not in room
    assert "write p/notes.txt" in report


def test_chat_at_a_terminal_hands_over_the_keyboard(home, model):
    env = build_environment(home, model, TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1")
    with pexpect.spawn(COMMAND, ["chat"], env=env, encoding="utf-8", timeout=60) as chat:
        chat.expect("Ctrl-D leaves")
        chat.expect_exact(">")
        chat.send("/drive\r")
        chat.expect("Ctrl-] hands")
        chat.expect("/workspace")
        chat.send("echo $((6*7))\r")
        chat.expect("42")
        chat.send("\x1d")
        chat.expect_exact("owner ran (exit=0): echo $((6*7))")
        chat.expect("released the keyboard")
        chat.expect_exact(">")
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0


def test_run_reports_one_object_and_leaves_nothing(home, model):
    model.add_replies(make_shell_call("echo id > greet.sh; ./greet.sh"), *["DONE: it works"] * 3)
    process = codriver("run", "write greet.sh and run it", "--json", home=home, model=model)
    result = json.loads(process.stdout)
    assert (process.returncode, result["outcome"], result["reason"]) == (
        1,
        "stopped",
        "command_failed",
    )
    assert result["summary"].startswith("[stopped — last command exited 126;")
    assert (result["nudges"], result["changed"]) == (2, ["/workspace/greet.sh"])
    assert not list_containers(home, "--all")


def test_run_reads_a_task_copies_files_and_streams_events(home, model, tmp_path):
    (tmp_path / "in.txt").write_text("abc")
    model.add_replies(make_shell_call("rev in.txt > out.txt; env"), "DONE: reversed")
    flags = [
        "--events",
        "--copy-in",
        "in.txt",
        "--copy-out",
        "out.txt",
        "--check",
        "test -s out.txt",
    ]
    process = codriver(
        "run",
        *flags,
        home=home,
        model=model,
        input="reverse it",
        cwd=tmp_path,
        CODRIVER_API_KEY="k3y",
    )
    events = [json.loads(line) for line in process.stdout.splitlines()]
    assert (events[0]["type"], events[-1]["outcome"]) == ("turn_started", "verified")
    assert (tmp_path / "out.txt").read_text().strip() == "cba"
    assert "k3y" not in process.stdout + process.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_removes_the_ephemeral_sandbox(home, model, signal_number):
    model.add_replies(make_shell_call("sleep 600"))
    command = [COMMAND, "run", "--events", "wait"]
    with subprocess.Popen(
        command, env=build_environment(home, model), stdout=subprocess.PIPE
    ) as run:
        while b"call_started" not in run.stdout.readline():
            assert run.poll() is None
        running = list_containers(home)
        run.send_signal(signal_number)
        assert running and run.wait(60) == 128 + signal_number
    assert not list_containers(home, "--all")


@pytest.fixture(scope="module")
def broken_servers():
    with (
        socket.socket() as closed_port,
        HTTPServer(("127.0.0.1", 0), MalformedHandler) as malformed,
    ):
        closed_port.bind(("127.0.0.1", 0))
        threading.Thread(target=malformed.serve_forever, daemon=True).start()
        yield {"CLOSED": closed_port.getsockname()[1], "MALFORMED": malformed.server_port}
        malformed.shutdown()


class MalformedHandler(SimpleHTTPRequestHandler):
    def do_POST(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n<html>\xff")

    do_GET = do_POST


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "expected_message"),
    [
        (["run", " "], {}, 2, "the task is empty"),
        (["run", "x", "--max-turns", "1001"], {}, 2, "1 to 1000"),
        (["run", "x", "--max-turns", "few"], {}, 2, "max_turns is 'few'; give a whole number"),
        (["run", "x", "--turbo"], {}, 2, "--turbo; see `codriver --help`"),
        (["run", "x", "--allow", "no such"], {}, 2, "not a target"),
        (["--allow", "no such", "run", "x", "--allow", "192.0.2.1"], {}, 2, "not a target"),
        (["run", "x", "--config", "absent.toml"], {}, 2, "absent.toml"),
        (["run", "x", "--model", "absent"], {}, 3, "absent"),
        (["chat", "--model", "absent"], {}, 3, "absent"),
        (["run", "x", "--image", "localhost/absent"], {}, 3, "codriver setup"),
        (["chat", "--image", "localhost/absent"], {}, 3, "codriver setup"),
        (["run", "x", "--model-url", "127.0.0.1:{CLOSED}"], {}, 3, "127.0.0.1:"),
        (["run", "x", "--model-url", "127.0.0.1:{MALFORMED}"], {}, 3, "127.0.0.1:"),
        (["run", "x"], {"PATH": "/nowhere"}, 3, "codriver setup"),
    ],
)
def test_bad_input_gets_one_line(
    home, model, broken_servers, arguments, variables, status, expected_message
):
    arguments = [argument.format(**broken_servers) for argument in arguments]
    process = codriver(*arguments, home=home, model=model, **variables)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (status, "", 1), (
        process.stderr
    )
    assert expected_message in process.stderr
    assert not list_containers(home, "--all")


def test_output_that_cannot_be_written_ends_without_a_traceback(home, model):
    model.add_replies(*[make_shell_call("whoami"), "DONE: root"] * 2)
    narrow = codriver("run", "who am I?", home=home, model=model, PYTHONIOENCODING="ascii")
    assert (narrow.returncode, narrow.stdout) == (0, "? done (step 2/50): root\n")
    to_full_disk = ["sh", "-c", '"$0" run "who am I?" > /dev/full', COMMAND]
    full = subprocess.run(to_full_disk, env=build_environment(home, model), capture_output=True)
    assert (full.returncode, full.stderr) == (3, b"codriver: [Errno 28] No space left on device\n")
    assert not list_containers(home, "--all")


def test_version_and_completion(home):
    assert codriver("--version", home=home).stdout.startswith("codriver 0.")
    script = codriver("--completion", "bash", home=home).stdout
    assert "--copy-out" in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_the_python_example(home, model):
    model.add_replies(*[make_shell_call("sort -u hosts.txt > unique.txt"), "DONE: sorted"] * 2)
    example = [sys.executable, ROOT / "examples/python_api.py"]
    assert subprocess.check_output(example, env=build_environment(home, model), text=True) == (
        "verified ['/workspace/unique.txt']\nhosts.txt\nverified after TurnStarted\n"
    )


def test_a_task_cannot_seem_to_change_its_sandboxs_scope(home):
    with (
        Sandbox(home=home) as sandbox,
        pytest.raises(UsageError, match="`allow` when you create it"),
    ):
        run_task("scan it", sandbox=sandbox, allow=[])


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), 15)"])
def test_a_program_that_never_closes_its_sandbox_leaves_nothing(home, ending):
    program = (
        f"import codriver, os; it = codriver.Sandbox(); print(it.run('id -u').output); {ending}"
    )
    process = subprocess.run(
        [sys.executable, "-uc", program], env=build_environment(home), capture_output=True
    )
    assert (process.stdout.strip(), process.stderr) == (b"0", b"")
    assert not list_containers(home, "--all")
