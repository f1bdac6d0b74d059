"""Kills the real `codriver chat` repeatedly, then compares its log with what ran."""

import json
import queue
import re
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress

from codriver.bridge.harness.events import CallFinished, CallStarted
from codriver.bridge.room import events as e
from codriver.bridge.room.event_store import read_entries
from codriver.bridge.views.text import format_entry
from tests.support.process import COMMAND, build_environment, codriver
from tests.support.scripted import make_shell_call

# Checkpoints exclude /run, so /undo cannot erase the evidence.
EXECUTION_LOG = "/run/executed"
JOB_COUNT, STEP_COUNT = 3, 2


class ChatProcess:
    """`codriver chat` on pipes."""

    def __init__(self, home, model, *args):
        self.process = subprocess.Popen(
            [COMMAND, "chat", *args],
            env=build_environment(home, model),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.printed = []
        self._lines = queue.Queue()
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_process()

    def send_lines(self, *lines):
        self.process.stdin.write("".join(f"{line}\n" for line in lines))
        self.process.stdin.flush()

    def wait_for_line(self, pattern, timeout=120):
        deadline = time.monotonic() + timeout
        with suppress(queue.Empty):
            while (
                line := self._lines.get(timeout=max(0, deadline - time.monotonic()))
            ) is not None:
                if re.search(pattern, line):
                    return line
        raise AssertionError(f"never printed {pattern!r}:\n" + "\n".join(self.printed))

    def kill_process(self):
        self.process.kill()
        self.process.wait()
        self._reader.join(5)
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def _read_output(self):
        for line in self.process.stdout:
            if line.endswith("\n"):
                self.printed.append(line[:-1])
                self._lines.put(line)
        self._lines.put(None)


def build_job_reply(body):
    """The same task and step always get the same command, so a rerun shows in EXECUTION_LOG."""
    run_index, job = max(re.findall(r"job-(\d{3})-(\d)", json.dumps(body["messages"])))
    step = sum(message["role"] == "tool" for message in body["messages"])
    if step >= STEP_COUNT:
        return "DONE: it ran"
    name = f"job-{run_index}-{job}-{step}"
    return make_shell_call(
        f"echo {name} >> {EXECUTION_LOG}; echo {name} > work-{job}; sleep 0.05; "
        f"(exec -a left-by-{name} sleep 9000) & ps -eo args | sed -n '/^left-by/p'"
    )


def run_until_killed(home, model, run_index, phase, rng):
    """Kills at a random instant of `phase`. Returns the lines that were printed before that."""
    model.replies.clear()
    model.add_replies(*[build_job_reply] * 50)
    with ChatProcess(home, model) as chat:
        # A request for approval outlives a restart, and would hold the queue.
        chat.send_lines("/revoke ai", "/grant ai ask" if phase == "approvals" else "/grant ai")
        chat.send_lines(
            f"talk {run_index}", *(f"/ai !job-{run_index:03}-{job}" for job in range(JOB_COUNT))
        )
        if phase == "start":
            time.sleep(rng.uniform(0, 2))
        elif phase == "tasks":
            for _ in range(rng.randint(1, JOB_COUNT * STEP_COUNT * 2)):
                chat.wait_for_line(r"^\$ |^exit=")
            time.sleep(rng.uniform(0, 0.06))
        elif phase == "approvals":
            for _ in range(rng.randint(1, 3)):
                chat.wait_for_line("The owner decides")
                chat.send_lines("/approve")
            time.sleep(rng.uniform(0, 0.6))
        else:
            chat.send_lines("/undo force")
            for _ in range(JOB_COUNT):
                chat.wait_for_line(r"^task \d+ .* done ")
            time.sleep(rng.uniform(0, 0.2))
    return chat.printed


def audit_recovery(home, model, printed):
    """Restarts once more. `printed` has the lines of each run. Returns counts and faults."""
    model.replies.clear()
    model.add_replies(
        make_shell_call(f"cat {EXECUTION_LOG}; ps -eo args | sed -n '/^left-by/p'"), "DONE: it ran"
    )
    last = codriver("chat", home=home, model=model, input="/revoke ai\n/grant ai audit\n")
    assert last.returncode == 0, last.stdout + last.stderr
    entries = list(read_entries(home, "main"))
    events = [entry.event for entry in entries]
    *steps, final = [event.step for event in events if isinstance(event, CallFinished)]
    assert final.exit_code == 0, final
    run_counts = Counter(final.output.splitlines())
    started = {_get_job_name(event.arguments) for event in events if isinstance(event, CallStarted)}
    queued = [entry.task for entry in entries if isinstance(entry.event, e.TaskQueued)]
    results = [(it.task, it.event.result) for it in entries if isinstance(it.event, e.TaskEnded)]

    faults = [f"ran {count} times: {name}" for name, count in run_counts.items() if count > 1]
    faults += [f"ran with no event, or still runs: {name}" for name in run_counts.keys() - started]
    for step in steps:
        name = _get_job_name(step.arguments)
        if step.exit_code == 0 and name not in run_counts:
            faults.append(f"logged as run, but its effect is gone: {name}")
        if set(re.findall(r"left-by-(job-\d+)", step.output)) - {name[:7]}:
            faults.append(f"a process outlived a restart: {step.output}")
    if [entry.seq for entry in entries] != list(range(1, len(entries) + 1)):
        faults.append("the log has a gap")
    if sorted(task for task, _ in results) != queued:
        faults.append("a task did not end exactly once")
    for task, result in results[:-1]:
        if result.outcome != "stopped" and len(result.steps) < STEP_COUNT:
            faults.append(f"task {task} is incomplete, but is {result.outcome}")
    logged = iter("\n".join(filter(None, map(format_entry, entries))).splitlines())
    acknowledged = [line for lines in printed for line in lines]
    # `in` advances the iterator, so the order is checked too.
    faults += [f"printed but lost: {line}" for line in acknowledged if line not in logged][:1]
    counts = {
        "lines printed": len(acknowledged),
        "events": len(entries),
        "commands run": len(run_counts),
        "tasks interrupted": sum(result.reason == "interrupted" for _, result in results),
    }
    return counts, faults


def _get_job_name(arguments):
    return arguments["command"].split()[1]
