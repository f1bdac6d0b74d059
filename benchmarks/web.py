"""The web room's speed, against a real server and sandbox: python -m benchmarks.web

The model is scripted, so none of this is the model's time. All viewers share this one process.
"""

import asyncio
import json
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

from websockets.asyncio.client import connect

from codriver.bridge.harness import events as h
from codriver.bridge.harness.result import Reason, Result, Step
from codriver.bridge.room import events as e
from codriver.bridge.room.access_tokens import AccessTokens
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.permissions import OWNER
from tests.support.browser import launch_chromium, open_tab
from tests.support.process import COMMAND, build_environment, remove_persistent_sandboxes
from tests.support.scripted import ScriptedModel, make_shell_call
from tests.support.web import LINK, connect_member

EVENT_COUNT = 100_000
VIEWER_COUNT = 100
# 50 KB a second is about 600 full lines a second.
HOUR_BYTES = 50_000 * 3600


def print_row(label, measured, target):
    print(f"| {label} | {measured} | {target} |", flush=True)


def format_percentiles(seconds):
    p50, p99 = (statistics.quantiles(seconds, n=100, method="inclusive")[i] for i in (49, 98))
    return f"median {p50 * 1000:.1f} ms, 99th percentile {p99 * 1000:.1f} ms"


def fill_log(home):
    """Write a long history of messages and tasks. Return a token for each viewer."""
    step = Step("run_shell", {"command": "ls -l"}, 0, "-rw-r--r-- 1 root root 9 notes.txt\n" * 10)
    result = Result(
        outcome="done", reason=Reason.COMPLETED, summary="x", iteration_budget=8, steps=[step]
    )
    turn = [h.TurnStarted(1, 8), h.CallStarted(step.tool, step.arguments), h.CallFinished(step)]
    task = [
        e.TaskQueued(OWNER, "list the files"),
        e.TaskStarted([]),
        *turn * 2,
        e.TaskEnded(result),
    ]
    with closing(EventStore(home, "main")) as store:
        store._db.execute("PRAGMA synchronous = OFF")
        event_log = EventLog(store)
        tokens = [
            AccessTokens(event_log).invite_member(OWNER, f"viewer{n}") for n in range(VIEWER_COUNT)
        ]
        while event_log.state.seq < EVENT_COUNT:
            event_log.record_event(e.Said(OWNER, "what is in that directory now?"))
            task_id = event_log.state.last_task_id + 1
            for event in task:
                event_log.record_event(event, task_id)
    return tokens


@asynccontextmanager
async def connect_viewer(link):
    base, token = link.split("#")
    async with connect(f"ws{base[4:]}api/socket", max_size=None, proxy=None) as socket:
        await socket.send(json.dumps({"type": "hello", "token": token}))
        await socket.send(json.dumps({"type": "watch"}))
        while isinstance(await socket.recv(), str):
            pass
        yield socket
        socket.transport.abort()


async def measure_startup(home, link):
    started_at = time.perf_counter()
    with closing(EventStore(home, "main")) as store:
        EventLog(store)
    elapsed = time.perf_counter() - started_at
    print_row(f"{EVENT_COUNT:,} events: the server replays the log", f"{elapsed:.2f} s", "1 s")
    async with launch_chromium() as browser, open_tab(browser, "about:blank") as page:
        await page.goto(link)
        ready = "() => document.querySelector('.verdict') && performance.now()"
        elapsed = await (await page.wait_for_function(ready)).json_value() / 1000
    print_row(
        f"{EVENT_COUNT:,} events: Chromium shows the page, nothing cached",
        f"{elapsed:.2f} s",
        "1 s",
    )


async def measure_echo(owner, note):
    delays = []
    for key in ["x", "\x7f"] * 150:
        owner.screen.clear()
        started_at = time.perf_counter()
        await owner.send_keys(key)
        await owner.wait_until(lambda: owner.screen)
        delays.append(time.perf_counter() - started_at)
        await asyncio.sleep(0.01)
    print_row(
        f"Keystroke to echo at the socket, {note}", format_percentiles(delays), "median 10 ms"
    )


async def collect_output_delays(socket, delays):
    async for data in socket:
        if isinstance(data, bytes) and len(data) < 1000:
            delays += [time.time() - float(stamp) for stamp in re.findall(rb"at (\d+\.\d+)", data)]


async def measure_stop(owner, model, note):
    delays = []
    for _ in range(3):
        model.add_replies(make_shell_call("yes"))
        await owner.send_message("/grant ai flood")
        await owner.wait_for_event("call_streamed")
        await asyncio.sleep(1)
        started_at = time.perf_counter()
        await owner.send_message("/stop")
        await owner.wait_for_event("task_ended")
        delays.append(time.perf_counter() - started_at)
    print_row(f"`/stop` to verdict during `yes`, {note}", f"worst of 3: {max(delays):.2f} s", "1 s")


async def measure_many_viewers(owner, model, links):
    await owner.send_message("/drive")
    await asyncio.sleep(1)
    await measure_echo(owner, "alone")
    async with AsyncExitStack() as stack:
        delays = []
        for link in links:
            socket = await stack.enter_async_context(connect_viewer(link))
            stack.callback(asyncio.create_task(collect_output_delays(socket, delays)).cancel)
        await measure_echo(owner, f"{VIEWER_COUNT} viewers")
        await owner.send_keys("for n in {1..200}; do echo at $EPOCHREALTIME; sleep .02; done\r")
        await owner.wait_for_event("ran")
        await asyncio.sleep(0.5)
        label = f"A line of output to each of {VIEWER_COUNT} viewers ({len(delays):,} arrivals)"
        print_row(label, format_percentiles(delays), "99th percentile 100 ms")
        await owner.send_message("/release")
        await measure_stop(owner, model, f"{VIEWER_COUNT} viewers")


async def measure_memory(owner, model, link, pid):
    sizes = []
    async with connect_viewer(link) as stalled:
        stalled.transport.pause_reading()
        for _ in range(10):
            model.add_replies(
                make_shell_call(f"yes {'x' * 79} | head -c {HOUR_BYTES // 10}"), "DONE: printed"
            )
            await owner.send_message("/grant ai print")
            assert (await owner.wait_for_event("task_ended"))["result"]["steps"][0][
                "exit_code"
            ] == 0
            owner.screen.clear()
            status = Path(f"/proc/{pid}/status").read_text()
            sizes.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) // 1024)
    label = f"Server memory after each tenth of {HOUR_BYTES // 10**6} MB, one viewer stalled"
    print_row(label, f"{', '.join(map(str, sizes))} MB", "flat")


async def main(home, model):
    tokens = fill_log(home)
    command = [COMMAND, "serve", "--port", "0"]
    with subprocess.Popen(
        command, env=build_environment(home, model), stdout=subprocess.PIPE
    ) as server:
        try:
            link = next(match[0] for line in server.stdout if (match := LINK.search(line.decode())))
            links = [f"{link.split('#')[0]}#{token}" for token in tokens]
            print("| Web room | Measured | Target |\n|---|---|---|")
            await measure_startup(home, link)
            async with connect_member(link) as owner:
                await measure_many_viewers(owner, model, links)
                await measure_memory(owner, model, links[0], server.pid)
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ScriptedModel([]) as scripted:
        try:
            asyncio.run(main(Path(directory), scripted))
        finally:
            remove_persistent_sandboxes(directory)
