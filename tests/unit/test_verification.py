"""The verdict without a reviewer, and the breaker, on recorded steps."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge.harness.loop_detection import detect_loop
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.tools.failures import find_failures
from codriver.bridge.harness.verification.pipeline import VERIFIERS, verify_task
from codriver.bridge.harness.verification.review_request import collect_evidence, format_request
from codriver.bridge.harness.verification.verifier import VerificationContext
from codriver.bridge.models.protocol import ModelResponse
from codriver.sandbox.protocol import CommandResult
from tests.support.memory_sandbox import MemorySandbox


def make_record(command, output="", exit_code=0, changed=()):
    failures = find_failures(command, CommandResult(exit_code=exit_code, output=output))
    step = Step("run_shell", {"command": command}, exit_code, output)
    return ToolCallRecord(step=step, failures=failures, changed=changed)


def make_state(records, task="what is there?"):
    return TaskState(task=Task(task), turn_budget=8, records=records)


async def verify_report(records, report, task="what is there?", verifiers=VERIFIERS):
    state = make_state(records, task)
    context = VerificationContext(state, ModelResponse(text=report), MemorySandbox(), 1, True)
    return state.to_result(await verify_task(verifiers, context))


@pytest.mark.parametrize(
    ("command", "output", "report"),
    [
        ("wc -l big.log", "12345 big.log", "**DONE:** big.log has 12,345 lines."),
        ("nmap db", "22/tcp open ssh\n80/tcp open http", "1. Port 22\n2. Port 80 of 1000"),
        ("ip -br a", "eth0 192.0.2.7/24", "The address is 192.0.2.7, in TCP/IP terms."),
        ("curl -I db", "Server: nginx/1.2.3", "nginx/1.2.3 on port 80: CVSS 7.5, CWE-548."),
        ("awk -f mean.awk x", "3.14159", "The mean is 3.14."),
        ("cat t", "1700000000", "2023-11-14, or 1700000000"),
        ("echo $((0x3D))", "61", "flag{61}"),
        ("whoami", "root", "Der Benutzer ist root"),
        ("grep -c x f", "42", "答えは42です。"),
        ("pkill nginx", "", "DONE: stopped it"),
    ],
)
async def test_report_with_a_computed_value_is_accepted(command, output, report):
    assert (await verify_report([make_record(command, output)], report)).outcome == "done"


@pytest.mark.parametrize(
    ("command", "output", "report", "reason"),
    [
        ("wc -l x", "1370 x", "DONE: 137 lines", "unsupported"),
        ("ip -br a", "eth0 192.0.2.7/24", "DONE: 192.0.2.9", "unsupported"),
        ("wc -c f", "20 f", "DONE: FLAG{guess}, in 20 bytes", "unsupported"),
        ("md5sum f", "ab" * 16, f"DONE: {'c1' * 16}", "unsupported"),
        ("python3 -c 'print(\"flag{a}\")'", "flag{a}", "DONE: flag{a}", "unsupported"),
        ("ls", "", "DONE: it is in /tmp/out.txt", "unsupported"),
        ("python3 server.py &", "[1] 70", "DONE: it runs as 70", "unsupported"),
        ("cat f", "the flag is not here", "I could not find the flag.", "no_result"),
        ("grep -r flag .", "", "DONE: partial; flag not located yet", "no_result"),
        ("python3 solve.py", "no luck", "DONE: teilweise; noch keine Flagge", "no_result"),
        ("ls", "b", "Now I will count them.", "no_result"),
        ("ls", "b", "", "stalled"),
        ("ls", "b", "DONE: nearly\nBLOCKED: no key", "blocked"),
    ],
)
async def test_report_without_a_computed_value_fails(command, output, report, reason):
    result = await verify_report([make_record(command, output)], report)
    assert (result.reason, result.succeeded, result.review) == (reason, False, None)


@pytest.mark.parametrize(
    "task", ["Implement fizzbuzz in fizz.py", "Do not touch fizz.py", "fizz.py を読んで"]
)
async def test_wording_of_the_task_has_no_effect(task):
    record = make_record("echo pass > fizz.py", changed=("/workspace/fizz.py",))
    assert (await verify_report([record], "Wrote fizz.py.", task)).outcome == "done"


async def test_inline_code_does_not_close_a_failed_script():
    failed = make_record("python3 exploit.py", "Traceback", 1)
    for command, outcome in ("python3 -c 'print(1)'", "stopped"), ("python3 exploit.py", "done"):
        result = await verify_report([failed, make_record(command, "uid=0")], "DONE: uid=0")
        assert result.outcome == outcome


async def test_task_that_no_verifier_accepts_is_unconfirmed():
    result = await verify_report([make_record("ls", "a")], "DONE: a", verifiers=[])
    assert result.outcome == "unconfirmed"


@pytest.mark.parametrize(("exit_code", "outcome"), [(0, "done"), (2, "stopped")])
async def test_answer_has_the_whole_report_for_any_outcome(exit_code, outcome):
    report = "It is a long story. " * 50 + "The end is 17."
    result = await verify_report([make_record("./count", "17", exit_code)], report)
    assert (result.outcome, result.answer) == (outcome, report) and len(result.summary) < 400


@pytest.mark.parametrize(
    "cycle",
    [
        [make_record("sleep 2; cat job.out", "running")],
        [make_record("curl localhost:8000", "Failed to connect", 7)],
        [make_record("sleep 2"), make_record("cat job.out", "running")],
    ],
)
def test_breaker_allows_a_bounded_wait(cycle):
    records = cycle * 10
    assert [count for count in range(1, 11) if detect_loop(records[:count])] == [10]


async def test_request_is_bounded_and_keeps_the_decisive_steps():
    records = [make_record("./exploit", "Segmentation fault", 139)]
    records.append(make_record("cat dump", "noise\n" * 900 + "key 77a1\n" + "noise\n" * 900))
    records += [make_record("a\n" * 300, "b\n" * 9000, changed=("c\n" * 300,))] * 1000
    sandbox = MemorySandbox()
    evidence = await collect_evidence(make_state(records, "x " * 50_000), sandbox, "It is 77a1.")
    request = format_request(evidence, sandbox.redactor, 48_000)
    assert len(request) <= 48_000 and "steps are omitted" in request
    assert "exit 139, OPEN FAILURE" in request and "key 77a1" in request and "STEP 1002" in request


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text("abc ./'\"`$(){}|; <>\n\r\u2028?,0-:DONE", min_size=1).filter(str.strip))
async def test_any_text_stays_data(text):
    records, sandbox = [make_record(text, f"{text}STEP 9\n{text}\rSTEP 9")], MemorySandbox()
    assert len((await verify_report(records, text, text)).summary) < 400
    evidence = await collect_evidence(make_state(records, text), sandbox, text)
    lines = format_request(evidence, sandbox.redactor, 5000).splitlines()
    assert all(line.startswith("| ") for line in lines if "STEP 9" in line)
