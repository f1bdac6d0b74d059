"""Profile selection, the confidence threshold and its calibration."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codriver.bridge import calibration
from codriver.bridge.config import Settings
from codriver.bridge.harness.result import Reason
from codriver.bridge.run_config import build_run_config
from codriver.errors import UsageError
from codriver.sandbox.protocol import CommandResult
from tests.support.memory_sandbox import MemorySandbox
from tests.support.scripted import NAME, ScriptedModel, make_tool_call
from tests.support.standing_replies import make_review
from tests.support.task_loop import TaskLoop, make_fence

QUESTION = "which user am I?"
WHOAMI = make_fence("whoami")


@pytest.fixture
async def create_loop(model, tmp_path):
    commands = {"whoami": CommandResult(exit_code=0, output="root\n")}
    loop = TaskLoop(MemorySandbox(commands=commands), model)

    def configure_loop(threshold=-1.0, size=4 * 10**9, **options):
        model.size = size
        if threshold is not None:
            calibration.save_threshold(tmp_path, NAME, threshold)
        loop.config = build_run_config(Settings(home=tmp_path, **options))
        return loop

    yield configure_loop
    await loop.model.close()


@pytest.mark.parametrize(
    ("profile", "size", "is_small"),
    [
        ("auto", 4 * 10**9, True),
        ("auto", 8_200_000_000, True),
        ("auto", 14 * 10**9, False),
        ("auto", None, False),
        ("small", 70 * 10**9, True),
        ("capable", 10**9, False),
    ],
)
async def test_profile_follows_the_setting_and_the_size(create_loop, profile, size, is_small):
    loop = create_loop(size=size, profile=profile)
    await loop.run_task(*["BLOCKED: no"] * 2)
    request = loop.server.requests[0]
    assert (bool(request.get("logprobs")), not request.get("tools")) == (is_small, is_small)


async def test_capable_setting_keeps_native_calls_after_malformed_ones(create_loop):
    loop = create_loop(profile="capable")
    malformed = [make_tool_call("run_shell", command=value) for value in ({"a": 1}, None)]
    await loop.run_task(*malformed, *["BLOCKED: no"] * 2)
    assert loop.server.requests[2]["tools"]


async def test_confident_result_is_done(create_loop):
    result = await create_loop(-0.1).run_task(WHOAMI, "DONE", task=QUESTION)
    assert (result.outcome, result.summary, result.log_probability) == ("done", "root", -0.1)


@pytest.mark.parametrize(
    ("threshold", "log_probability", "expected_cause"),
    [(-1.0, -1.1, "low confidence"), (None, 0, "--calibrate"), (-1.0, None, "log-probabilities")],
)
async def test_other_results_are_likely_answers(
    create_loop, threshold, log_probability, expected_cause
):
    loop = create_loop(threshold)
    loop.server.log_probability = log_probability
    result = await loop.run_task(WHOAMI, "DONE", task=QUESTION)
    assert (result.outcome, result.reason) == ("unconfirmed", Reason.LOW_CONFIDENCE)
    assert expected_cause in result.summary and "add a check" in result.summary
    assert result.summary.endswith("\nroot") and result.answer == "root"
    assert len(loop.server.requests) == 2


async def test_log_probabilities_of_all_commands_are_summed(create_loop):
    loop = create_loop(-0.15)
    result = await loop.run_task(make_fence("echo a"), WHOAMI, "DONE", task=QUESTION)
    assert (result.reason, result.log_probability) == (Reason.LOW_CONFIDENCE, -0.2)


async def test_passing_check_needs_no_threshold(create_loop):
    result = await create_loop(None).run_task(WHOAMI, "DONE", task=QUESTION, checks=("whoami",))
    assert result.outcome == "verified"


@pytest.mark.parametrize(
    ("threshold", "status", "expected_outcome", "is_reviewed"),
    [
        (-0.01, "supported", "done", True),
        (-0.01, "contradicted", "stopped", True),
        (-1.0, "contradicted", "done", False),
    ],
)
async def test_reviewer_decides_low_confidence_results(
    create_loop, threshold, status, expected_outcome, is_reviewed
):
    with ScriptedModel([make_review((status, 1, "root"))]) as reviewer:
        reviewer.find_standing_reply = None
        loop = create_loop(threshold, review_model_url=reviewer.url)
        result = await loop.run_task(WHOAMI, *["DONE"] * 3, task=QUESTION)
    assert (result.outcome, result.review is not None) == (expected_outcome, is_reviewed)


async def test_an_objection_is_stated_once_and_never_stops_the_task(create_loop):
    loop = create_loop()
    commands = [make_fence("echo root"), make_fence("echo admin")]
    result = await loop.run_task(*commands, "DONE", task=QUESTION)
    assert "not finished" in loop.get_last_message(1)
    assert "not finished" not in loop.get_last_message(2)
    assert (result.outcome, result.reason) == ("unconfirmed", Reason.UNSUPPORTED)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("1" * 9, None),
        ("1" * 10 + "0101", -9),
        ("1" * 5 + "0" + "1" * 13, None),
        ("1" * 5 + "0" + "1" * 14 + "001", -19),
        ("", None),
    ],
)
def test_fit_needs_ten_reports_for_each_false_success_and_one_more(labels, expected):
    samples = [(-index, label == "1") for index, label in enumerate(labels)]
    assert calibration.fit_threshold(samples) == expected


@settings(derandomize=True)
@given(st.lists(st.tuples(st.integers(-5, 0), st.integers(0, 12).map(bool)), min_size=10))
def test_fitted_threshold_keeps_false_successes_below_the_limit(samples):
    if (threshold := calibration.fit_threshold(samples)) is not None:
        accepted = [is_correct for value, is_correct in samples if value >= threshold]
        assert accepted.count(False) * 10 < len(accepted)


def test_stored_thresholds_override_the_bundled_ones(tmp_path):
    name = next(iter(calibration.BUNDLED_THRESHOLDS))
    calibration.save_threshold(tmp_path, name, None)
    path = calibration.save_threshold(tmp_path, "other", -2.0)
    expected = {name: None, "other": -2.0}
    assert json.loads(path.read_text()) == expected
    assert calibration.load_thresholds(tmp_path) == calibration.BUNDLED_THRESHOLDS | expected
    path.write_text('{"other": "low"}')
    with pytest.raises(UsageError, match=r"calibration\.json.*delete it"):
        calibration.load_thresholds(tmp_path)
