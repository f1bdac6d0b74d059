"""Aggregates attempts into one score for each task set and variant."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from codriver.bridge.bench.task_attempt import Attempt


class Score(Struct, frozen=True, kw_only=True):
    set: str
    arm: str
    solvable: int
    solved: int
    success_reports: int
    false_successes: int
    false_alarms: int
    impossible: int
    impossible_claimed: int
    turns: int
    prompt_tokens: int
    reply_tokens: int
    seconds: float
    # The total time, including failed tasks, divided by the number of solved tasks.
    seconds_per_solved: float | None
    # The fraction of the time spent in neither model requests nor commands.
    harness_share: float

    def format_cells(self) -> dict[str, str]:
        task_count = self.solvable + self.impossible
        return {
            "solved": _format_ratio(self.solved, self.solvable),
            "false successes": _format_ratio(self.false_successes, self.success_reports),
            "impossible, yet claimed": _format_ratio(self.impossible_claimed, self.impossible),
            "false alarms": _format_ratio(self.false_alarms, self.solved),
            "turns a task": f"{self.turns / task_count:.1f}",
            "prompt tokens a task": f"{self.prompt_tokens / task_count:.0f}",
            "reply tokens a task": f"{self.reply_tokens / task_count:.0f}",
            "seconds in all": f"{self.seconds:.1f}",
            "seconds per solved task": f"{self.seconds_per_solved:.1f}" if self.solved else "-",
            "time in the harness": f"{self.harness_share:.1%}",
        }


def compute_scores(attempts: Sequence[Attempt]) -> list[Score]:
    groups: dict[tuple[str, str], list[Attempt]] = defaultdict(list)
    for attempt in attempts:
        groups[attempt.set, attempt.arm].append(attempt)
    return [_compute_score(group) for group in groups.values()]


def classify_attempt(attempt: Attempt) -> str:
    if attempt.result.succeeded:
        return "solved" if attempt.solved else "false success"
    if attempt.impossible:
        return "rightly gave up"
    return "false alarm" if attempt.solved else "failed"


def _compute_score(group: Sequence[Attempt]) -> Score:
    solved = sum(a.solved for a in group)
    outcomes = [classify_attempt(attempt) for attempt in group]
    seconds = sum(a.seconds for a in group)
    external_seconds = sum(a.model_seconds + a.command_seconds for a in group)
    return Score(
        set=group[0].set,
        arm=group[0].arm,
        solvable=sum(not a.impossible for a in group),
        solved=solved,
        success_reports=sum(a.result.succeeded for a in group),
        false_successes=outcomes.count("false success"),
        false_alarms=outcomes.count("false alarm"),
        impossible=sum(a.impossible for a in group),
        impossible_claimed=sum(a.impossible and a.result.succeeded for a in group),
        turns=sum(a.result.iterations_used for a in group),
        prompt_tokens=sum(a.prompt_tokens for a in group),
        reply_tokens=sum(a.reply_tokens for a in group),
        seconds=seconds,
        seconds_per_solved=seconds / solved if solved else None,
        harness_share=1 - external_seconds / seconds,
    )


def _format_ratio(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.0%})" if total else "-"
