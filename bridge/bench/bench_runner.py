"""Runs every task with every variant, each in a new sandbox."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from codriver.bridge.bench.display import show_progress_bar
from codriver.bridge.bench.journal import hash_source_code, hash_values, open_journal
from codriver.bridge.bench.task_attempt import Attempt, Variant, attempt_task, run_task_setup
from codriver.bridge.bench.task_file import BenchTask, TaskSets
from codriver.bridge.config import Settings
from codriver.bridge.harness.questions import warm_up_model
from codriver.sandbox.backends.registry import create_backend
from codriver.sandbox.protocol import SandboxSpec
from codriver.sandbox.session import AsyncSandbox


async def run_bench(
    settings: Settings, variants: Sequence[Variant], task_sets: TaskSets, repeats: int, fresh: bool
) -> list[Attempt]:
    """Unless `fresh` is true, reuse the attempts of an identical interrupted run."""
    spec = settings.build_sandbox_spec()
    jobs = [
        (set_name, task, repeat)
        for repeat in range(1, repeats + 1)
        for set_name, tasks in task_sets.items()
        for task in tasks
    ]
    # `settings` and the variant's name determine its RunConfig.
    models = [(v.name, await v.model.get_capabilities(), v.model.name) for v in variants]
    job_ids = [(set_name, task.id, repeat) for set_name, task, repeat in jobs]
    image_id = await create_backend(spec).resolve_image_id()
    run_id = hash_values(settings, spec, image_id, hash_source_code(), models, job_ids)
    attempts = []
    with (
        open_journal(settings.home / "bench" / f"{run_id}.jsonl", fresh) as journal,
        show_progress_bar(len(variants) * len(jobs)) as report_attempt,
    ):
        async with aclosing(SandboxProvider(spec)) as provider:
            # Interleaved variants would evict each other's weights and prompt cache.
            for variant in variants:
                await warm_up_model(variant.model, variant.config)
                for job in jobs:
                    key = hash_values(variant.name, job)
                    if not (is_resumed := key in journal.attempts):
                        sandbox = await provider.prepare_sandbox(job[1])
                        journal.add_attempt(key, await attempt_task(sandbox, variant, *job))
                    attempts.append(journal.attempts[key])
                    report_attempt(attempts[-1], is_resumed)
    return attempts


class SandboxProvider:
    """Overlaps each sandbox's start with the previous removal, so that neither slows a task."""

    def __init__(self, spec: SandboxSpec) -> None:
        self._spec = spec
        self._sandbox: AsyncSandbox | None = None
        self._removal: asyncio.Task[None] | None = None

    async def prepare_sandbox(self, task: BenchTask) -> AsyncSandbox:
        if self._sandbox:
            self._removal, self._sandbox = asyncio.create_task(self._sandbox.close()), None
        sandbox = AsyncSandbox(self._spec)
        await sandbox.start()
        self._sandbox = sandbox
        await run_task_setup(sandbox, task)
        if self._removal:
            await asyncio.shield(self._removal)
        return sandbox

    async def aclose(self) -> None:
        try:
            if self._sandbox:
                await self._sandbox.close()
        finally:
            if self._removal:
                await self._removal
