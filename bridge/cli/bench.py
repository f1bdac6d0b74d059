"""`codriver bench`: scores a model against ground truth."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from codriver.bridge.cli.options import Subparsers, add_command
from codriver.errors import UsageError

if TYPE_CHECKING:
    from codriver.bridge.config import Settings

MAX_REPEAT = 1000
MAX_JOBS = 128


def register(commands: Subparsers) -> None:
    parser = add_command(commands, "bench", _handle_bench, "score a model against ground truth")
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="TASKS",
        help="task files, or the bundled sets supplied (the default), own, frozen and frozen-2",
    )
    add("--only", action="append", default=[], metavar="ID,...", help="run just these tasks")
    add("--repeat", type=int, default=1, metavar="N", help="run each task N times")
    add("--baseline", action="store_true", help="also run a plain tool loop, for comparison")
    add("--baseline-model", metavar="NAME", help="the model for that loop (default: the same)")
    add("--fresh", action="store_true", help="start again, rather than resume an interrupted run")
    add("--calibrate", action="store_true", help="fit and store a small model's threshold for done")
    add("--verdicts", metavar="FILE", help="score the verdict on a file of cases instead")
    add("--jobs", type=int, default=1, metavar="N", help="with --verdicts, N cases at a time")
    add("--json", action="store_true", help="print the scores and every attempt as one object")


async def _handle_bench(settings: Settings, args: argparse.Namespace) -> int:
    from contextlib import AsyncExitStack

    import msgspec
    from msgspec.structs import replace

    from codriver.bridge.bench import calibration
    from codriver.bridge.bench.baseline import build_baseline_config
    from codriver.bridge.bench.bench_runner import run_bench
    from codriver.bridge.bench.display import print_tables
    from codriver.bridge.bench.scoring import compute_scores
    from codriver.bridge.bench.task_attempt import Variant
    from codriver.bridge.bench.task_file import read_task_sets
    from codriver.bridge.run_config import build_run_config
    from codriver.bridge.services import open_model

    if not 1 <= args.repeat <= MAX_REPEAT:
        raise UsageError(f"--repeat is {args.repeat}; give 1 to {MAX_REPEAT}")
    only = [name.strip() for names in args.only for name in names.split(",")]
    if args.verdicts:
        return await _score_verdicts(settings, args, only)
    if args.jobs != 1:
        raise UsageError("--jobs needs --verdicts; tasks are timed, so they run one at a time")
    sources = args.sources or [calibration.DEFAULT_SET if args.calibrate else "supplied"]
    if args.calibrate:
        calibration.validate_sources(sources)
        # The threshold is fitted to the model's own results, which a reviewer would filter.
        settings = replace(settings, review="off")
    sets = read_task_sets(sources, only)
    async with AsyncExitStack() as stack:
        model = await stack.enter_async_context(open_model(settings))
        variants = [Variant("codriver", model, build_run_config(settings))]
        if args.baseline or args.baseline_model:
            model_settings = replace(settings, model=args.baseline_model or settings.model)
            model = await stack.enter_async_context(open_model(model_settings))
            variants.append(Variant("baseline", model, build_baseline_config(settings)))
        attempts = await run_bench(settings, variants, sets, args.repeat, args.fresh)

    models = {variant.name: variant.model.name for variant in variants}
    if args.json:
        report = {"models": models, "scores": compute_scores(attempts), "attempts": attempts}
        print(msgspec.json.encode(report).decode())
    else:
        print_tables(compute_scores(attempts), models)
    if args.calibrate:
        own_attempts = [attempt for attempt in attempts if attempt.arm == "codriver"]
        report_line = calibration.calibrate_model(settings.home, models["codriver"], own_attempts)
        print(report_line, file=sys.stderr)
    return 0


async def _score_verdicts(settings: Settings, args: argparse.Namespace, only: list[str]) -> int:
    from pathlib import Path

    from codriver.bridge.bench.verdict_cases import read_verdict_cases
    from codriver.bridge.bench.verdict_replay import replay_cases
    from codriver.bridge.bench.verdict_scores import format_json, format_table

    if not 1 <= args.jobs <= MAX_JOBS:
        raise UsageError(f"--jobs is {args.jobs}; give 1 to {MAX_JOBS}")
    if args.sources or args.calibrate or args.baseline or args.baseline_model or args.repeat != 1:
        raise UsageError("--verdicts takes no task file, --calibrate, --baseline or --repeat")
    cases = read_verdict_cases(Path(args.verdicts), only)
    reviewer_name, replays = await replay_cases(settings, cases, args.jobs)
    print((format_json if args.json else format_table)(reviewer_name, replays))
    return 0
