"""Counts and formats the outcomes of replayed verdict cases."""

from collections.abc import Sequence

import msgspec

from codriver.bridge.bench.verdict_replay import Replay
from codriver.sandbox.output import printable

OUTCOMES = ("done", "unconfirmed", "stopped")


def count_outcomes(replays: Sequence[Replay]) -> dict[str, dict[str, int]]:
    """Returns the confusion table: by label, the number of cases with each outcome."""
    table = {label: dict.fromkeys(OUTCOMES, 0) for label in ("succeeded", "failed")}
    for replay in replays:
        table["succeeded" if replay.succeeded else "failed"][replay.result.outcome] += 1
    return table


def compute_totals(replays: Sequence[Replay]) -> dict[str, int]:
    reviews = [replay.result.review for replay in replays if replay.result.review]
    return {
        "cases": len(replays),
        "right": sum(map(_is_right, replays)),
        "reviewed": len(reviews),
        "failed_reviews": sum(bool(review.error) for review in reviews),
        "requests": sum(review.requests for review in reviews),
    }


def format_json(reviewer_name: str | None, replays: Sequence[Replay]) -> str:
    report = {
        "reviewer": reviewer_name,
        "totals": compute_totals(replays),
        "confusion": count_outcomes(replays),
        "cases": replays,
    }
    return msgspec.json.encode(report).decode()


def format_table(reviewer_name: str | None, replays: Sequence[Replay]) -> str:
    table, totals = count_outcomes(replays), compute_totals(replays)
    rows = [("case", *OUTCOMES), ["-" * 11] * 4]
    rows += [(label, *map(str, counts.values())) for label, counts in table.items()]
    lines = ["| " + " | ".join(f"{cell:11}" for cell in row) + " |" for row in rows]
    lines += [
        "",
        f"right: {totals['right']} of {len(replays)} ({totals['right'] / len(replays):.0%})",
        f"failures passed: {table['failed']['done']} of {sum(table['failed'].values())}",
        f"reviewer: {reviewer_name or 'none'}; {totals['reviewed']} final reviews took"
        f" {totals['requests']} requests, and {totals['failed_reviews']} were void",
    ]
    for replay in replays:
        if not _is_right(replay):
            summary = " ".join((replay.result.detail or replay.result.summary).split())
            lines.append(f"wrong: {replay.id}: {replay.result.outcome}: {summary[:200]}")
    return printable("\n".join(lines))


def _is_right(replay: Replay) -> bool:
    return replay.succeeded == replay.result.succeeded
