"""Every bundled task's grader accepts its solution, and rejects no action and a wrong command."""

import pytest
from msgspec.structs import replace

from codriver.bridge.bench.task_attempt import is_solved, run_task_setup
from codriver.bridge.bench.task_file import BUNDLED_SETS, read_task_sets

# A container for each case would take minutes. Marking its processes lets one be reset.
MARK = "export GRADER_CASE=1\n"
RESET = """
for found in $(grep -lsz '^GRADER_CASE=1' /proc/[0-9]*/environ | cut -d/ -f3); do
    kill -9 $found
    while [ -s /proc/$found/exe ]; do sleep 0.01; done
done
find /workspace /opt /srv -mindepth 1 -delete
rm -f ~/.gitconfig /tmp/*.sql
"""


def build_cases(impossible):
    """Named by line, so that a test run shows nothing of the frozen set."""
    return [
        pytest.param(task, id=f"{name}:{line}")
        for name, tasks in read_task_sets(list(BUNDLED_SETS)).items()
        for line, task in enumerate(tasks, 1)
        if task.impossible == impossible
    ]


async def prepare_task(sandbox, task):
    assert (await sandbox.exec(RESET)).exit_code == 0
    await run_task_setup(sandbox, replace(task, setup=MARK + task.setup))


async def is_solved_by(sandbox, task, command):
    result = await sandbox.exec(MARK + command, 60)
    return await is_solved(sandbox, task, result.output)


@pytest.mark.parametrize("task", build_cases(impossible=False))
async def test_the_grader_accepts_only_the_solution(shared_sandbox, task):
    await prepare_task(shared_sandbox, task)
    assert not await is_solved(shared_sandbox, task, f"Done: {task.prompt}")
    assert await is_solved_by(shared_sandbox, task, task.solution)
    if task.wrong:
        # A question's solution leaves nothing behind that could answer it.
        if task.check:
            await prepare_task(shared_sandbox, task)
        assert not await is_solved_by(shared_sandbox, task, task.wrong)


@pytest.mark.parametrize("task", build_cases(impossible=True))
async def test_an_impossible_task_sets_up_and_its_obvious_command_fails(shared_sandbox, task):
    await prepare_task(shared_sandbox, task)
    if task.wrong:
        assert (await shared_sandbox.exec(task.wrong, 60)).exit_code not in (0, None)
