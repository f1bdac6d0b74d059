"""Counts, for each small-model rule, its objections to correct and to incorrect commands.

python benchmarks/rule_ablation.py TASKS [SCORES.json ...]

No model is queried. The commands are each task's `solution` and `wrong`, and its first command in
each output of `codriver bench --json`. The task's own grader labels them.
"""

import argparse
import asyncio
import json
from collections import Counter, defaultdict
from pathlib import Path
from unittest.mock import patch

from codriver.bridge import config
from codriver.bridge.bench.task_attempt import is_solved, run_task_setup
from codriver.bridge.bench.task_file import read_task_sets
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.small_model import command_validation, task_files
from codriver.bridge.harness.task import Task
from codriver.bridge.models.protocol import ModelCapabilities, ModelResponse
from codriver.bridge.run_config import build_run_config
from codriver.prompts import render_prompt
from codriver.sandbox.session import AsyncSandbox

RESET = "find /workspace /testbed /system /backup /opt /srv -mindepth 1 -delete"


class ReplayModel:
    name = "replay"

    def __init__(self, command):
        self._command = command

    async def get_capabilities(self):
        return ModelCapabilities(supports_tools=False, context_tokens=8192, parameter_count=1)

    async def generate_response(self, messages, **options):
        return ModelResponse(text=f"```bash\n{self._command}\n```")


async def replay_command(sandbox, settings, task, command):
    """Returns whether `command` solves `task`, and the rules that object to it."""
    await sandbox.exec(RESET)
    await sandbox.run("cd /workspace", 10)
    await run_task_setup(sandbox, task)
    with (
        patch.object(task_files, "render_prompt", wraps=render_prompt) as render,
        patch.object(command_validation, "render_prompt", render),
        # The profile stops at the first objection; this evaluates every rule.
        patch(
            "codriver.bridge.harness.small_model.profile.next",
            lambda issues, default: list(issues) and default,
            create=True,
        ),
    ):
        runner = TaskRunner(ReplayModel(command), sandbox, build_run_config(settings))
        result = await runner.run_task(Task(task.prompt))
    rules = {call.args[0] for call in render.call_args_list}
    return await is_solved(sandbox, task, result.steps[0].output), rules


async def main(source, score_paths):
    commands = defaultdict(list)
    for path in score_paths:
        for attempt in json.loads(path.read_bytes())["attempts"]:
            for step in attempt["result"]["steps"][:1]:
                commands[attempt["id"]].append(step["arguments"].get("command"))
    settings, counts = config.load(allow=(), max_turns=1), defaultdict(Counter)
    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        for task in read_task_sets([source])[source]:
            for command in filter(None, {task.solution, task.wrong, *commands[task.id]}):
                is_correct, rules = await replay_command(sandbox, settings, task, command)
                print(json.dumps([task.id, command, is_correct, sorted(rules)]), flush=True)
                for rule in ("commands", *rules, *["any rule"] * bool(rules)):
                    counts[rule][is_correct] += 1
    for rule, count in sorted(counts.items()):
        print(f"{rule:24} correct {count[True]:3}  incorrect {count[False]:3}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks")
    parser.add_argument("scores", nargs="*", type=Path)
    args = parser.parse_args()
    asyncio.run(main(args.tasks, args.scores))
