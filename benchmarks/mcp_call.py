"""Times `run_shell("true")` over `codriver mcp`, beside an empty tool on the SDK's own server.

Run: python benchmarks/mcp_call.py [CALL_COUNT]. It needs the image from `codriver setup`.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mcp import Client, StdioServerParameters

COMMAND = str(Path(sys.executable).with_name("codriver"))
# The first batch is a warm-up.
BATCH_SIZE = 20
EMPTY_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("empty", log_level="ERROR")
@server.tool(structured_output=False)
async def empty() -> str:
    return ""
server.run()
"""


async def time_call(client, name, arguments):
    start = time.perf_counter()
    result = await client.call_tool(name, arguments)
    elapsed_ms = (time.perf_counter() - start) * 1000
    assert not result.is_error, result
    return elapsed_ms


async def measure_calls(home, call_count):
    arguments = ["mcp", "--home", home]
    async with (
        Client(
            StdioServerParameters(command=COMMAND, args=arguments, env=dict(os.environ))
        ) as ours,
        Client(StdioServerParameters(command=sys.executable, args=["-c", EMPTY_SERVER])) as empty,
    ):
        samples = {"run_shell": [], "empty": []}
        cases = [(ours, "run_shell", {"command": "true"}), (empty, "empty", {})]
        # Batches alternate, so that a change of load affects both. Calls in a batch are
        # consecutive, so work that a server defers until after its response is counted.
        for _ in range(1 + call_count // BATCH_SIZE):
            for client, name, arguments in cases:
                for _ in range(BATCH_SIZE):
                    samples[name].append(await time_call(client, name, arguments))
    print(f"first run_shell, with its checkpoint: {samples['run_shell'][0]:.0f} ms")
    for name, values in samples.items():
        percentiles = statistics.quantiles(values[BATCH_SIZE:], n=100)
        median, p95 = percentiles[49], percentiles[94]
        print(f"{name}: min {min(values):.2f} ms, median {median:.2f} ms, p95 {p95:.2f} ms")
    print(f"load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        try:
            asyncio.run(measure_calls(home, int(sys.argv[1]) if sys.argv[1:] else 500))
        finally:
            subprocess.run([COMMAND, "sandbox", "rm", "room-main", "--yes", "--home", home])
