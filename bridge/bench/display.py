"""Terminal output of the benchmark: a progress bar, then a table for each task set."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from codriver.bridge.bench.scoring import Score, classify_attempt
from codriver.bridge.bench.task_attempt import Attempt
from codriver.sandbox.output import printable


@contextmanager
def show_progress_bar(total: int) -> Iterator[Callable[[Attempt, bool], None]]:
    console = _create_console(stderr=True)
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn())
    # Redraw only between tasks: a refresh thread would count as time in the harness.
    bar = progress.Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    row = bar.add_task("", total=total)

    def report_attempt(attempt: Attempt, is_resumed: bool) -> None:
        if console.is_terminal:
            duration = "from the interrupted run" if is_resumed else f"{attempt.seconds:.1f} s"
            name = f"{attempt.arm} {attempt.set} {attempt.id}"
            console.print(printable(f"{classify_attempt(attempt):16} {name} ({duration})"))
        bar.update(row, advance=1, refresh=True)

    with bar:
        yield report_attempt


def print_tables(scores: Sequence[Score], models: dict[str, str]) -> None:
    """`models` maps the name of each variant to the name of its model."""
    console = _create_console(stderr=False)
    for name in dict.fromkeys(score.set for score in scores):
        set_scores = [score for score in scores if score.set == name]
        headings = [name, *(f"{score.arm} ({models[score.arm]})" for score in set_scores)]
        columns = (Column(printable(heading), overflow="fold") for heading in headings)
        table = Table(*columns, box=box.MARKDOWN)
        for label in set_scores[0].format_cells():
            table.add_row(label, *(score.format_cells()[label] for score in set_scores))
        console.print(table)


def _create_console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        # A wrapped row would break the table as Markdown.
        console.width = 1000
    return console
