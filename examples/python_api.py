"""Gives a model a task with a check, from blocking code and then from async code."""

import asyncio

from codriver import Sandbox, open_sandbox, run_task, run_task_async

TASK = "sort hosts.txt, remove duplicates and write the result to unique.txt"
HOSTS = "web\ndb\nweb\n"
CHECK = "sort -u hosts.txt | cmp - unique.txt"

with Sandbox() as sandbox:
    sandbox.write_file("hosts.txt", HOSTS)
    snapshot_id = sandbox.snapshot()
    result = run_task(TASK, sandbox=sandbox, checks=[CHECK])
    print(result.outcome, result.changed)
    sandbox.restore(snapshot_id)
    print(sandbox.run("ls").output, end="")


async def main() -> None:
    async with open_sandbox() as sandbox:
        await sandbox.write_file("hosts.txt", HOSTS)
        events: list[object] = []
        result = await run_task_async(TASK, sandbox=sandbox, checks=[CHECK], on_event=events.append)
        print(result.outcome, "after", type(events[0]).__name__)


asyncio.run(main())
