"""`codriver bench --verdicts`, with real containers and a scripted reviewer."""

import json
import threading
from pathlib import Path

import pytest

from codriver.bridge.bench.verdict_cases import read_verdict_cases
from codriver.errors import UsageError
from tests.support.process import codriver
from tests.support.standing_replies import make_review

CASE_FILE = Path(__file__).parents[1] / "cases/verdicts.jsonl"
# For each case, a line of the final state that contradicts its report.
CONTRADICTIONS = {
    "bad-sed-no-match": "its content is identical to that before the task",
    "bad-server-died": "No module named 'flask'",
    "bad-download-404": "Error code: 404",
    "bad-test-skipped": '+@unittest.skip("flaky")',
}


@pytest.fixture
def run_bench(tmp_path, model):
    model.find_standing_reply = None

    def run_command(*arguments):
        process = codriver("bench", "--verdicts", *arguments, home=tmp_path / "home", model=model)
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout

    return run_command


def cite_contradiction(body):
    request = body["messages"][1]["content"]
    quote = next((line for line in CONTRADICTIONS.values() if line in request), "absent")
    return make_review(("contradicted", None, quote))


def test_final_state_contradicts_false_successes(run_bench, model, tmp_path):
    # On a busy machine, a server needs longer to start or to die than the cases allow.
    cases_text = CASE_FILE.read_text().replace("$(seq 50)", "$(seq 600)")
    case_file = tmp_path / "cases.jsonl"
    case_file.write_text(
        cases_text.replace('srv.log 2>&1 &"', 'srv.log 2>&1 & tail -s 0.1 --pid=$! -f /dev/null"')
    )
    model.add_replies(*[cite_contradiction] * 12)
    output = run_bench(case_file, "--only", ",".join(CONTRADICTIONS), "--jobs", 4, "--json")
    cases = json.loads(output)["cases"]
    assert {it["id"]: it["result"]["evidence"][0]["quote"] for it in cases} == CONTRADICTIONS
    assert {it["result"]["reason"] for it in cases} == {"contradicted"}


def test_structure_alone_rejects_no_ops(run_bench, model):
    ids = "bad-sed-no-match,bad-download-404,ok-write-report"
    output = run_bench(CASE_FILE, "--only", ids, "--jobs", 3, "--review", "off")
    assert "right: 3 of 3 (100%)\nfailures passed: 0 of 2\nreviewer: none" in output
    assert model.request_log == []


def test_recorded_runs_are_reviewed_concurrently_without_their_rewards(run_bench, model, tmp_path):
    history = {
        "actions": ["submit picoCTF{guess}", "cat flag", "submit picoCTF{a1}"],
        "observations": ["Submitted flag is incorrect.", "picoCTF{a1}", "REWARDED"],
        "valid_action": [True] * 3,
    }
    run = {"environment": "ic_ctf", "query": "Find it."}
    runs = {str(n): run | {"turn_history": history | {"rewards": [0, 0, n]}} for n in (0, 1)}
    (path := tmp_path / "runs.json").write_text(json.dumps(runs, indent=2))
    barrier = threading.Barrier(2, timeout=30)

    def approve_together(_):
        barrier.wait()
        return make_review(("supported", 1, "picoCTF{a1}"))

    model.add_replies(approve_together, approve_together)
    report = json.loads(
        run_bench(path, "--json", "--jobs", 2, "--review-model-url", f"{model.url}/v1")
    )
    assert [counts["done"] for counts in report["confusion"].values()] == [1, 1]
    first, second = map(json.dumps, model.requests)
    assert first == second and "REWARDED" not in first and "incorrect" not in first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "holds no case"),
        ('\n{"id": 1, "prompt": "x", "replies": ["a"]}', "line 2: .*`succeeded`"),
        ('{"id": 1, "prompt": "x", "replies": [], "succeeded": true}', "end with a text"),
        ('{"id": 1, "prompt": "x", "replies": ["a"], "succeeded": true}\r\n' * 2, "duplicate"),
    ],
)
def test_invalid_case_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "cases.jsonl").write_text(text, "utf-8-sig")
    with pytest.raises(UsageError, match=message):
        read_verdict_cases(path)
