"""Measures the overhead of the firewall sidecar. Prints a Markdown table. Sends no packets.

python -m benchmarks.scope
"""

import asyncio
import os
import tempfile
import time
from pathlib import Path
from statistics import median

from codriver.bridge import config
from codriver.sandbox.backends.podman.client import Podman
from codriver.sandbox.protocol import SandboxSpec
from codriver.sandbox.session import AsyncSandbox

ROUNDS = 7
IMAGE = config.load().image


async def measure_ms(awaitable):
    started = time.perf_counter()
    await awaitable
    return (time.perf_counter() - started) * 1000


async def measure_podman_baseline():
    """The same two containers and one exec, with podman alone."""
    podman, name = Podman(), f"codriver-floor-{os.getpid()}"
    idle = (IMAGE, "sleep", "60")

    async def start():
        await podman.run_command("run", "-d", f"--name={name}", "--network=bridge", *idle)
        await podman.run_command(
            "run", "-d", f"--name={name}-2", f"--network=container:{name}", *idle
        )
        await podman.run_command("exec", f"{name}-2", "true")

    try:
        return await measure_ms(start())
    finally:
        await podman.run_command("rm", "--force", "--depend", "--time=0", name)


async def measure_first_result(spec):
    sandbox = AsyncSandbox(spec)

    async def start():
        await sandbox.start()
        await sandbox.run("true")

    try:
        return await measure_ms(start())
    finally:
        await sandbox.close()


async def main(home):
    spec = SandboxSpec(image=IMAGE, home=home, allow=("198.51.100.7",))
    starts = [
        (await measure_first_result(spec), await measure_podman_baseline()) for _ in range(ROUNDS)
    ]
    startup, baseline = map(median, zip(*starts, strict=True))
    print("| What | Median |\n|---|---|")
    print(f"| A sandbox with a scope, to its first result | {startup:.0f} ms |")
    ratio = startup / baseline
    print(f"| podman alone: two containers and one exec | {baseline:.0f} ms ({ratio:.2f}x) |")
    async with AsyncSandbox(spec) as sandbox:
        for size in (1, 1000, 10_000):
            targets = [f"198.18.{n // 100}.{n % 100 * 2}:{80 + n % 20}" for n in range(size)]
            change = median(
                [await measure_ms(sandbox.network.set_scope(targets)) for _ in range(3)]
            )
            check = median(
                [await measure_ms(sandbox.network.collect_blocked_targets()) for _ in range(20)]
            )
            print(f"| Changing the scope, {size} targets | {change:.0f} ms |")
            print(f"| Asking what was blocked, {size} targets | {check:.1f} ms |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory)))
