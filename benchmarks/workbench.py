"""The speed of search and of the file browser, over HTTP: python -m benchmarks.workbench"""

import asyncio
import random
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from codriver import defaults
from codriver.bridge.harness import events as h
from codriver.bridge.harness.result import Reason, Result, Step
from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.permissions import OWNER
from tests.support.browser import launch_chromium, open_tab, select_tab
from tests.support.process import remove_persistent_sandboxes
from tests.support.scripted import ScriptedModel
from tests.support.web import connect_member, serve_room

EVENT_COUNT = 100_000
RUN_COUNT = 7
QUERIES = {
    "a word in every output": "open",
    "a word in the oldest event only": "kickoff",
    "an absent phrase": "ssh password",
    "an absent Cyrillic word": "пароль",
    "a JSON key of the log, absent from its texts": "exit_code",
}
# Resolves once the directory's rows have been painted.
OPEN_DIRECTORY = """async (name) => {
    const nextFrame = () => new Promise(requestAnimationFrame), start = performance.now();
    const buttons = [...document.querySelectorAll(".file-rows button")];
    buttons.find((it) => it.textContent === name).click();
    while (!document.querySelector(".file-row")) await nextFrame();
    await nextFrame();
    return (performance.now() - start) / 1000;
}"""


def build_step(rng):
    address = f"10.0.{rng.randrange(256)}.{rng.randrange(256)}"
    lines = [f"{rng.randrange(65536)}/tcp open ssh OpenSSH {rng.random():.6f}" for _ in range(20)]
    return Step("run_shell", {"command": f"nmap -sV {address}"}, 0, "\n".join(lines))


def fill_log(home):
    """Tasks of three steps, each with 20 lines of output. Returns the size of the log."""
    rng = random.Random(1)
    with closing(EventStore(home, "main")) as store:
        log = EventLog(store)
        with store.write_transaction():
            log.record_event(e.Said(OWNER, "kickoff"))
            while log.state.seq < EVENT_COUNT:
                task_id = log.record_task(e.TaskQueued(OWNER, "scan the next hosts"))
                steps, events = [build_step(rng) for _ in range(3)], [e.TaskStarted([])]
                for turn, step in enumerate(steps, 1):
                    events += [h.TurnStarted(turn, 8), h.CallStarted(step.tool, step.arguments)]
                    events.append(h.CallFinished(step))
                fields = {"summary": "scanned", "iteration_budget": 8, "steps": steps}
                result = Result(outcome="done", reason=Reason.COMPLETED, **fields)
                for event in (*events, e.TaskEnded(result)):
                    log.record_event(event, task_id)
    return store.path.stat().st_size


def print_row(label, seconds, cpu_text="-"):
    median, slowest = statistics.median(seconds) * 1000, max(seconds) * 1000
    print(f"| {label} | {median:.0f} ms | {slowest:.0f} ms | {cpu_text} |", flush=True)


async def measure_request(client, label, endpoint, **query):
    seconds, cpu_start = [], time.process_time()
    for _ in range(RUN_COUNT):
        start = time.perf_counter()
        (await client.http.get(f"api/{endpoint}", params=query)).raise_for_status()
        seconds.append(time.perf_counter() - start)
    print_row(label, seconds, f"{(time.process_time() - cpu_start) / RUN_COUNT * 1000:.0f} ms")


async def main(home, model):
    print(f"Log: {fill_log(home) / 1e6:.0f} MB")
    print("| Request | Median | Slowest | Mean CPU time of this process |\n|---|---|---|---|")
    async with (
        serve_room(home, model, defaults.IMAGE) as room,
        connect_member(link := room.issue_owner_link(), watch=False) as client,
    ):
        for label, query in QUERIES.items():
            await measure_request(client, f"Search: {label}", "search", q=query)
        for count in (10, 10_000):
            await room.sandbox.exec(f"mkdir {count} && cd {count} && seq {count} | xargs touch")
            await measure_request(client, f"List {count:,} files", "files", path=str(count))
        async with launch_chromium() as browser, open_tab(browser, link) as page:
            await select_tab(page, "Files")
            for count in (10, 10_000):
                seconds = []
                for _ in range(RUN_COUNT):
                    await page.locator(".directory-row").first.wait_for()
                    seconds.append(await page.evaluate(OPEN_DIRECTORY, f"{count}/"))
                    await page.locator(".breadcrumbs button").first.click()
                print_row(f"Open {count:,} files in Chromium, click to paint", seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ScriptedModel([]) as scripted:
        try:
            asyncio.run(main(Path(directory), scripted))
        finally:
            remove_persistent_sandboxes(directory)
