"""The main job with a real model: the one that `codriver setup` left, or CODRIVER_MODEL."""

import json

from codriver import Sandbox
from tests.support.process import codriver


def test_a_room_task_leaves_its_file(settings):
    task = "make a directory proj3, write notes.txt in it containing hello world, then list it"
    done = codriver("chat", home=settings.home, input=f"/grant ai\n/ai !{task}\n", timeout=280)
    assert done.returncode == 0, done.stderr
    assert "step 1/8" in done.stdout and "exit=0" in done.stdout
    # The confidence depends on the model and the CPU.
    assert "✔ done" in done.stdout or "likely result" in done.stdout
    with Sandbox(name="room-main", home=settings.home) as sandbox:
        assert sandbox.exec("cat proj3/notes.txt").output.strip() == "hello world"


def test_run_reports_a_value(settings):
    task = "run whoami and tell me the result"
    result = json.loads(codriver("run", task, "--json", home=settings.home, timeout=280).stdout)
    assert result["reason"] in ("completed", "low_confidence") and "root" in result["summary"]
