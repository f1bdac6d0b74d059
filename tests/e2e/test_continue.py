"""`codriver run --continue`, after `kill -9` in the middle of a call."""

import json
import subprocess

import pytest

from tests.support.process import COMMAND, build_environment, codriver, remove_persistent_sandboxes
from tests.support.scripted import make_shell_call


@pytest.fixture
def home(tmp_path):
    yield tmp_path
    remove_persistent_sandboxes(tmp_path)


def test_continue_after_a_crash_keeps_the_context_and_reruns_nothing(home, model):
    model.add_replies(
        make_shell_call("echo first >> runs; echo value=$((4700 + 11))"),
        [
            make_shell_call("echo second >> runs; echo started; sleep 600"),
            make_shell_call("rm runs"),
        ],
        make_shell_call("paste -s runs"),
        "DONE: finished",
    )
    arguments = [COMMAND, "run", "--sandbox", "job", "--events", "do the long job"]
    environment = build_environment(home, model)
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE) as process:
        for event in map(json.loads, process.stdout):
            if event["type"] == "call_streamed" and "started" in event["text"]:
                process.kill()
                break
    options = "--continue", "--sandbox", "job", "--json", "--check", "test -s runs"
    done = codriver("run", *options, "be brief", home=home, model=model, CODRIVER_REVIEW="off")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert [step["exit_code"] for step in result["steps"]] == [0, None, None, 0]
    assert (result["outcome"], result["steps"][-1]["output"]) == ("verified", "first\tsecond")
    prompt = json.dumps(model.requests[-1]["messages"])
    for text in ("Task: do the long job", "value=4711", "[interrupted:", "Order: be brief"):
        assert text in prompt


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "needs --sandbox"), (("--sandbox", "x"), "no sandbox x")]
)
def test_continue_needs_an_existing_sandbox(tmp_path, arguments, message):
    done = codriver("run", "--continue", *arguments, home=tmp_path)
    assert done.returncode == 2 and message in done.stderr
