"""`codriver bench --calibrate`: fits the model's confidence threshold to graded attempts."""

from collections.abc import Sequence
from pathlib import Path

from codriver.bridge.bench.task_attempt import Attempt
from codriver.bridge.calibration import fit_threshold, save_threshold
from codriver.bridge.harness.result import Reason
from codriver.errors import UsageError

DEFAULT_SET = "frozen-2"
# The recipes are near copies of these sets' tasks, so a threshold fitted to them is too low.
TUNED_SETS = ("supplied", "own", "frozen")


def validate_sources(sources: Sequence[str]) -> None:
    if tuned := [source for source in sources if source in TUNED_SETS]:
        raise UsageError(
            f"--calibrate: the small-model profile was tuned on the set `{tuned[0]}`; "
            f"give {DEFAULT_SET} or a task file"
        )


def calibrate_model(home: Path, model_name: str, attempts: Sequence[Attempt]) -> str:
    """Stores the threshold, and returns a description of it."""
    if all(attempt.result.log_probability is None for attempt in attempts):
        raise UsageError(
            f"--calibrate: no command of {model_name} has a log-probability: its server returns "
            "none, or it does not use the small-model profile (--profile small); nothing was stored"
        )
    # A repeated task is not an independent sample.
    samples = [
        (attempt.result.log_probability, attempt.solved)
        for attempt in attempts
        if attempt.repeat == 1
        and attempt.result.log_probability is not None
        and attempt.result.reason in (Reason.COMPLETED, Reason.LOW_CONFIDENCE)
    ]
    threshold = fit_threshold(samples)
    path = save_threshold(home, model_name, threshold)
    if threshold is None:
        return (
            f"No threshold is safe for {model_name} on these {len(samples)} candidate successes, "
            f"so its tasks will be `unconfirmed`. Use more tasks. Stored in {path}."
        )
    accepted = [is_correct for value, is_correct in samples if value >= threshold]
    return (
        f"The threshold of {model_name} is {threshold:.2f}. It accepts {len(accepted)} of "
        f"{len(samples)} candidate successes, {accepted.count(False)} of them false. "
        f"Stored in {path}."
    )
