"""Measures the harness's time for each turn of a long task, with an instant model and sandbox.

Run from the repository: python -m benchmarks.turn_overhead
The time includes the event log, state saving, token estimates, loop detection and compaction.
"""

import asyncio
import random
import statistics
import tempfile
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from codriver.bridge.config import Settings
from codriver.bridge.harness import events
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.task import Task
from codriver.bridge.models.protocol import ModelCapabilities, ModelResponse, ToolCall
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.task_states import TaskStateStore
from codriver.bridge.run_config import build_run_config
from codriver.sandbox.protocol import CommandResult
from tests.support.memory_sandbox import MemorySandbox

TURN_COUNT = 1000
REPETITION_COUNT = 5
CONTEXT_SIZES = (16_000, 1_000_000)
WINDOWS = ((10, 60), (275, 325), (940, 990))


def get_command(turn):
    return f"./probe{turn % 30} --port {turn}"


class InstantModel:
    name = "instant"

    def __init__(self, context_tokens):
        self._context_tokens, self._turn = context_tokens, 0

    async def get_capabilities(self):
        return ModelCapabilities(supports_tools=True, context_tokens=self._context_tokens)

    async def generate_response(self, messages, *, tools=(), **_):
        if not tools:
            return ModelResponse(text="A summary. " * 100)
        self._turn += 1
        call = ToolCall("run_shell", {"command": get_command(self._turn)})
        return ModelResponse(text="", tool_calls=(call,))


class TimingHooks(TaskHooks):
    def __init__(self, event_log):
        self._event_log, self._task_states = event_log, TaskStateStore(event_log)
        self.turn_times, self.compaction_count = [], 0

    def emit_event(self, event):
        if isinstance(event, events.TurnStarted):
            # CPU time, because waiting for the disk or for a core does not depend on the turn.
            self.turn_times.append(time.process_time())
        self.compaction_count += isinstance(event, events.Compacted)
        self._event_log.record_event(event, 1)

    def save_state(self, state):
        self._task_states.save_state(1, state)


async def measure_task(context_tokens):
    """Returns each turn's milliseconds, and the number of compactions. One call in 7 fails."""
    rng, sandbox = random.Random(0), MemorySandbox()
    for turn in range(1, TURN_COUNT + 1):
        output = "\n".join(f"row {row} size {rng.randrange(10**6)}" for row in range(50))
        result = CommandResult(exit_code=int(turn % 7 == 0), output=output)
        sandbox.commands[get_command(turn)] = result
    with tempfile.TemporaryDirectory() as home, closing(EventStore(Path(home), "main")) as store:
        hooks = TimingHooks(EventLog(store))
        config = build_run_config(Settings(max_turns=TURN_COUNT))
        runner = TaskRunner(InstantModel(context_tokens), sandbox, config, hooks)
        await runner.run_task(Task("probe the ports"))
    durations = [1000 * (end - start) for start, end in pairwise(hooks.turn_times)]
    return durations, hooks.compaction_count


def main():
    for context_tokens in CONTEXT_SIZES:
        runs = [asyncio.run(measure_task(context_tokens)) for _ in range(REPETITION_COUNT)]
        print(f"context of {context_tokens:,} tokens, {runs[0][1]} compactions")
        for start, end in WINDOWS:
            mean = statistics.median(statistics.mean(times[start:end]) for times, _ in runs)
            print(f"  turns {start} to {end}: {mean:.2f} ms of CPU per turn")


if __name__ == "__main__":
    main()
