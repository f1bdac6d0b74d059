"""Measures the length of a review request, and the time to build it, for longer and longer tasks.

python benchmarks/review_request.py
"""

import asyncio
from time import perf_counter

from codriver.bridge.config import load
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.verification.review import MAX_REQUEST_LENGTH
from codriver.bridge.harness.verification.review_request import collect_evidence, format_request
from codriver.sandbox.session import AsyncSandbox

OUTPUT = "".join(f"10.0.0.{index % 256} GET /page 200\n" for index in range(800))
REPORT = "10.0.0.7 made 4 of 800 requests; see /etc/passwd."


async def measure_requests():
    async with AsyncSandbox(load().build_sandbox_spec()) as sandbox:
        for step_count in (1, 10, 100, 1000):
            steps = [
                Step("run_shell", {"command": f"cat {n}"}, 0, OUTPUT) for n in range(step_count)
            ]
            records = [ToolCallRecord(step=step) for step in steps]
            state = TaskState(task=Task("Count the requests."), turn_budget=1, records=records)
            durations = []
            for _ in range(5):
                start_time = perf_counter()
                evidence = await collect_evidence(state, sandbox, REPORT)
                request = format_request(evidence, sandbox.redactor, MAX_REQUEST_LENGTH)
                durations.append(perf_counter() - start_time)
            print(f"{step_count:5} steps: {len(request):6} characters, {min(durations):.3f} s")


if __name__ == "__main__":
    asyncio.run(measure_requests())
