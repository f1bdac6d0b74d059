"""Times checkpoints, scans and restores on a real sandbox.

python -m benchmarks.checkpoints
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from codriver.bridge import config
from codriver.sandbox.session import AsyncSandbox
from codriver.sandbox.snapshots import Snapshots

WORKSPACES = {
    "10 small files": "for i in {1..10}; do echo $i > $i; done",
    "1 GB in 100 files": "head -c 1G /dev/urandom | split -b 10737419",
    "50,000 files": "for d in {1..100}; do mkdir $d; for f in {1..500}; do "
    "echo $d $f > $d/$f; done; done",
}
COLUMNS = ("First", "Unchanged", "Unchanged, new process", "One file added", "Its undo", "Scan")


async def measure_seconds(operation, repeat_count=1):
    samples = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        await operation()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


async def measure_workspace(sandbox, setup_command):
    snapshots = sandbox.snapshots
    assert (await sandbox.exec(setup_command)).exit_code == 0
    first, unchanged = (
        await measure_seconds(snapshots.take),
        await measure_seconds(snapshots.take, 5),
    )
    restarted = await measure_seconds(lambda: Snapshots(sandbox).take(), 3)
    snapshot_id = await snapshots.take()
    await sandbox.exec("echo new > added")
    added, undone = (
        await measure_seconds(snapshots.take),
        await measure_seconds(lambda: snapshots.restore(snapshot_id)),
    )
    assert (await sandbox.exec("test -e added")).exit_code == 1
    return (
        first,
        unchanged,
        restarted,
        added,
        undone,
        await measure_seconds(snapshots.scan_files, 5),
    )


async def main():
    print("| In /workspace |", " | ".join(COLUMNS), "|\n|---" + "|---" * len(COLUMNS) + "|")
    with tempfile.TemporaryDirectory() as home:
        for name, setup_command in WORKSPACES.items():
            async with AsyncSandbox(config.load(home=Path(home)).build_sandbox_spec()) as sandbox:
                times = await measure_workspace(sandbox, setup_command)
            print(f"| {name} |", " | ".join(f"{time * 1000:,.0f} ms" for time in times), "|")


if __name__ == "__main__":
    asyncio.run(main())
