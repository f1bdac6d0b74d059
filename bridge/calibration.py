"""Fits and stores each small model's confidence threshold: the lowest log-probability of `done`."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from codriver.errors import ServiceError, UsageError
from codriver.filesystem import lock_file, write_atomically

FILE_NAME = "calibration.json"
# One more false success than was observed must still leave the rate within this.
MAX_FALSE_SUCCESS_RATE = 0.1

# By model name. None means that no threshold is safe.
Thresholds = dict[str, float | None]

# docs/small-models.md gives the origin of each.
BUNDLED_THRESHOLDS: Thresholds = {"codriver-smollm3:3b": -1.2, "codriver-smollm2:1.7b": -1.4}


def fit_threshold(samples: Sequence[tuple[float, bool]]) -> float | None:
    """Each sample is the log-probability of a candidate success, and whether it was correct."""
    for threshold in sorted(value for value, is_correct in samples if is_correct):
        accepted = [is_correct for value, is_correct in samples if value >= threshold]
        if (accepted.count(False) + 1) / len(accepted) <= MAX_FALSE_SUCCESS_RATE:
            return threshold
    return None


def load_thresholds(home: Path) -> Thresholds:
    return BUNDLED_THRESHOLDS | _read_thresholds(home / FILE_NAME)


def save_threshold(home: Path, model_name: str, threshold: float | None) -> Path:
    path = home / FILE_NAME
    try:
        with lock_file(path.with_suffix(".lock")):
            thresholds = _read_thresholds(path) | {model_name: threshold}
            write_atomically(path, msgspec.json.format(msgspec.json.encode(thresholds)))
    except OSError as error:
        raise ServiceError(f"cannot write {path}: {error.strerror}") from None
    return path


def _read_thresholds(path: Path) -> Thresholds:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Thresholds)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise UsageError(
            f"cannot read {path}: {error}; delete it and run `codriver bench --calibrate`"
        ) from None
