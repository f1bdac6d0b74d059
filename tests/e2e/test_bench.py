import json
import signal
import subprocess
import threading
import time

import pexpect
import pytest

from tests.support.process import COMMAND, build_environment, codriver
from tests.support.scripted import make_error_response, make_shell_call

TOUCH = {"id": "touch", "prompt": "make a marker", "check": "[ -f marker ]"}
READ = {"id": "read", "prompt": "what is the code?", "setup": "echo 4711 >.code", "answer": "4711"}
SOLVE_TOUCH = [make_shell_call("touch marker"), "DONE: made it"]
SOLVE_READ = [make_shell_call("cat .code"), "DONE: the code is 4711"]


def write_tasks(path, *tasks):
    path.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return path


@pytest.fixture
def bench(tmp_path, model):
    def run_bench(*args):
        return codriver("bench", *args, home=tmp_path / "home", model=model, cwd=tmp_path)

    return run_bench


def parse_report(process):
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


def delay_reply(reply):
    return lambda body: time.sleep(0.3) or reply


def test_claims_are_graded_by_ground_truth_in_a_fresh_sandbox(bench, model, tmp_path):
    write_tasks(tmp_path / "a.jsonl", TOUCH, TOUCH | {"id": "boast"}, TOUCH | {"id": "modest"})
    write_tasks(tmp_path / "b.jsonl", READ, {"id": "moon", "prompt": "fly", "impossible": True})
    model.add_replies(make_shell_call("sleep 0.3; touch marker"), delay_reply("DONE: made it"))
    model.add_replies(make_shell_call("touch other"), "DONE: made it")
    model.add_replies(make_shell_call("touch marker"), "BLOCKED: it cannot be made")
    model.add_replies(*SOLVE_READ, make_shell_call("touch wings"), "DONE: flew")

    report = parse_report(bench("a.jsonl", "b.jsonl", "--json", "--max-turns", 2))

    keys = "set solvable solved success_reports false_successes false_alarms impossible_claimed"
    assert [[score[key] for key in keys.split()] for score in report["scores"]] == [
        ["a.jsonl", 3, 2, 2, 1, 1, 0],
        ["b.jsonl", 1, 1, 2, 1, 0, 1],
    ]
    score, first = report["scores"][0], report["attempts"][0]
    # The tokens include two reviews.
    assert (score["turns"], score["prompt_tokens"], score["reply_tokens"]) == (6, 88, 56)
    assert score["seconds_per_solved"] == score["seconds"] / 2
    assert first["result"]["steps"][0]["arguments"] == {"command": "sleep 0.3; touch marker"}
    assert first["model_seconds"] >= 0.3 and first["command_seconds"] >= 0.3
    assert first["model_seconds"] + first["command_seconds"] < first["seconds"]
    assert "[ -f marker ]" not in json.dumps(model.requests)
    assert "echo 4711" not in json.dumps(model.requests)


def test_the_baseline_accepts_an_unsupported_claim(bench, model, tmp_path):
    write_tasks(tmp_path / "a.jsonl", TOUCH, READ)
    model.add_replies(
        *[[make_shell_call("./make-marker"), make_shell_call("echo ok")], "DONE: made it"] * 2
    )
    process = bench("a.jsonl", "--only", "touch", "--baseline", "--max-turns", 2)
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in process.stdout.splitlines()
    ]
    assert ["a.jsonl", "codriver (scripted)", "baseline (scripted)"] in rows
    assert ["false successes", "-", "1 of 1 (100%)"] in rows


def test_an_interrupted_run_resumes_and_a_finished_one_does_not(bench, model, tmp_path):
    tasks = write_tasks(tmp_path / "a.jsonl", TOUCH)
    requested, release = threading.Event(), threading.Event()
    model.add_replies(*SOLVE_TOUCH, lambda body: requested.set() or release.wait(60) and "late")
    arguments = ["a.jsonl", "--repeat", "2", "--json"]
    with subprocess.Popen(
        [COMMAND, "bench", *arguments],
        env=build_environment(tmp_path / "home", model),
        cwd=tasks.parent,
    ) as first:
        assert requested.wait(60)
        assert "running already" in bench(*arguments).stderr
        first.send_signal(signal.SIGINT)
        assert first.wait(60) == 130
    release.set()
    [event_log] = (tmp_path / "home/bench").iterdir()
    with event_log.open("a") as file:
        file.write('\n{"half a li')

    model.add_replies(*SOLVE_TOUCH)
    resumed = parse_report(bench(*arguments))
    assert [(attempt["repeat"], attempt["solved"]) for attempt in resumed["attempts"]] == [
        (1, True),
        (2, True),
    ]
    assert len(model.requests) == 5
    assert not event_log.exists()


def test_a_failing_setup_is_an_error_and_only_the_same_work_is_resumed(bench, model, tmp_path):
    def count_requests(first_task, *flags):
        write_tasks(tmp_path / "a.jsonl", first_task, READ | {"setup": "echo no disk; exit 4"})
        model.replies.clear()
        model.requests.clear()
        model.add_replies(*SOLVE_TOUCH)
        process = bench("a.jsonl", *flags)
        assert (process.returncode, process.stdout) == (2, "")
        assert "`read` exited 4" in process.stderr and "no disk" in process.stderr
        return len(model.requests)

    assert count_requests(TOUCH) == 2
    assert count_requests(TOUCH) == 0
    assert count_requests(TOUCH, "--fresh") == 2
    assert count_requests(TOUCH, "--max-turns", 3) == 2
    assert count_requests(TOUCH | {"check": "[ -e marker ]"}) == 2


def test_a_model_server_that_fails_is_an_error(bench, model, tmp_path):
    def fail_permanently(body):
        model.routes["/api/chat"] = make_error_response(400, "the runner is gone")
        return model.routes["/api/chat"]

    model.add_replies(fail_permanently)
    process = bench(write_tasks(tmp_path / "a.jsonl", TOUCH))
    assert (process.returncode, process.stdout) == (3, "")
    assert "the runner is gone" in process.stderr


def test_terminal_shows_each_task_and_the_bar(model, tmp_path):
    model.add_replies(*SOLVE_READ)
    tasks = write_tasks(tmp_path / "a.jsonl", READ | {"id": "[red]\x1b]0;title\x07"})
    variables = build_environment(tmp_path / "home", model, TERM="xterm")
    screen = pexpect.run(
        f"{COMMAND} bench a.jsonl", env=variables, cwd=tasks.parent, timeout=120, encoding="utf-8"
    )
    assert "1/1" in screen and "1 of 1 (100%)" in screen
    assert "[red]" in screen and "\x1b]0;title" not in screen


def test_calibration_is_stored_and_decides_later_tasks(bench, model, tmp_path):
    model.size, replies = 10**9, ["```bash\ncat .code\n```", "DONE"]
    path = write_tasks(tmp_path / "tasks.jsonl", *(READ | {"id": str(n)} for n in range(10)))
    model.add_replies(*replies * 10)
    process = bench(path, "--calibrate", "--json")
    assert json.loads(process.stdout)["scores"][0]["false_alarms"] == 10
    assert "is -0.10. It accepts 10 of 10" in process.stderr
    model.add_replies(*replies)
    assert parse_report(bench(path, "--only", "0", "--json"))["scores"][0]["success_reports"] == 1
    model.log_probability = None
    model.add_replies(*replies)
    process = bench(path, "--only", "0", "--calibrate")
    assert process.returncode == 2 and "nothing was stored" in process.stderr
    assert "tuned on the set `own`" in bench("own", "--calibrate").stderr


def test_the_cause_of_a_failure_is_not_graded_as_an_answer(bench, model, tmp_path):
    path = write_tasks(tmp_path / "tasks.jsonl", READ | {"answer": "never ran"})
    model.add_replies(*["It is unknown."] * 3)
    (attempt,) = parse_report(bench(path, "--json"))["attempts"]
    assert "never ran" in attempt["result"]["summary"] and not attempt["solved"]
