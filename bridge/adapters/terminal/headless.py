"""`codriver run`: one task, its files in and out, and its result on standard output."""

import json
import posixpath
import sys
import textwrap
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from codriver.bridge.adapters.terminal.console import OUTCOME_COLOURS, Console
from codriver.bridge.adapters.terminal.notices import print_notice, print_start_notices
from codriver.bridge.config import Settings
from codriver.bridge.harness.events import Blocked, CallStarted, FindingReported, TaskEvent
from codriver.bridge.harness.result import SERVICE_FAILURES, Reason, Result, build_stopped_result
from codriver.bridge.harness.task import Task, parse_task
from codriver.bridge.room.cli_recorder import CliRecorder, generate_run_name
from codriver.bridge.room.events import Entry, TaskEnded
from codriver.bridge.standalone import Continuation, open_model_in_background, run_standalone_task
from codriver.bridge.views.text import format_verdict
from codriver.errors import CodriverError, ServiceError, UsageError
from codriver.sandbox.backends.registry import list_persistent_sandboxes, remove_persistent_sandbox
from codriver.sandbox.protocol import WORKSPACE, SandboxError, SandboxSpec
from codriver.sandbox.scope.network import SandboxNetwork
from codriver.sandbox.session import AsyncSandbox


class Job(NamedTuple):
    text: str | bytes
    checks: list[str]
    sandbox: str | None
    copy_in: list[str]
    copy_out: list[str]
    output_format: Literal["json", "events"] | None
    # Continues the sandbox's last task. `text` is then an order, and may be empty.
    is_continuation: bool = False


async def run_headless(settings: Settings, job: Job) -> int:
    has_order = bool(job.text.strip())
    task = parse_task(job.text if has_order or not job.is_continuation else "continue", job.checks)
    for path in job.copy_in:
        if not Path(path).exists():
            raise UsageError(f"--copy-in: there is no {path}")
    # A named sandbox survives a failed copy, and a `kill -9` before the copy.
    provisional_name = generate_run_name() if job.copy_out and job.sandbox is None else None
    spec = settings.build_sandbox_spec(provisional_name or job.sandbox)
    # Rejects an invalid name or scope before a record exists for it.
    AsyncSandbox(spec)
    if job.is_continuation:
        await _require_persistent_sandbox(job.sandbox, spec)
    has_uncopied_files = False
    async with AsyncExitStack() as stack:
        pending_model = await stack.enter_async_context(open_model_in_background(settings))
        recorder = stack.enter_context(CliRecorder.open(spec))
        if recorder.has_secrets():
            raise UsageError(
                f"room {recorder.name} has secrets, which only its server can hide from the model "
                "and the log; give the task in the room"
            )
        saved_state = continuation = None
        if job.is_continuation:
            saved_state = recorder.load_last_state()
            continuation = Continuation(saved_state, task.text if has_order else "")
            task = _merge_tasks(saved_state.task, task, recorder.event_log.state.last_task_id)
        text, checks = task.text, list(task.checks)
        sandbox = AsyncSandbox(recorder.add_room_exclusions(spec))
        if provisional_name and not spec.allow:
            # It never gains a scope, so it needs no firewall sidecar, which is slow to start.
            sandbox.network = SandboxNetwork(sandbox.backend.firewall, replace(spec, name=None))
        recorder.record_size(*sandbox.terminal.size)
        sandbox.terminal.add_watcher(recorder.record_output)

        @stack.push_async_callback
        async def remove_provisional_sandbox() -> None:
            if provisional_name and not has_uncopied_files:
                # A failure to start has been reported already.
                with suppress(*([] if sandbox.system else [SandboxError])):
                    await remove_persistent_sandbox(spec)

        try:
            await stack.enter_async_context(sandbox)
            model = await pending_model
        except ServiceError as error:
            reason = Reason.SANDBOX_ERROR if isinstance(error, SandboxError) else Reason.MODEL_ERROR
            result = build_stopped_result(
                reason, str(error), iteration_budget=settings.max_turns or 0
            )
            with recorder.record_task(text, checks, [], saved_state):
                recorder.record_event(TaskEnded(result))
            return _print_result(job, result)
        print_start_notices(sandbox)
        if sys.stderr.isatty():
            print_notice(f"recording as {recorder.name}")
        recorder.record_sandbox(sandbox, "run", model.name)
        for path in job.copy_in:
            from codriver.sandbox.copying import copy_in

            recorder.record_copy(
                "upload", await copy_in(sandbox, Path(path), WORKSPACE), Path(path)
            )
        show_event = _create_event_printer(job)

        def handle_event(event: TaskEvent) -> None:
            nonlocal has_uncopied_files
            recorder.record_event(event)
            has_uncopied_files |= isinstance(event, CallStarted)
            show_event(event)

        def record_result(result: Result) -> None:
            recorder.record_event(TaskEnded(result))

        try:
            with recorder.record_task(text, checks, list(sandbox.network.scope), saved_state):
                result = await run_standalone_task(
                    settings,
                    pending_model,
                    sandbox,
                    task,
                    handle_event,
                    record_result,
                    on_state=recorder.save_state,
                    continuation=continuation,
                )
                record_result(result)
            status = _print_result(job, result)
            await recorder.record_hosts(sandbox)
        finally:
            all_copied = False
            try:
                copied = [await _copy_out(sandbox, recorder, path) for path in job.copy_out]
                all_copied = all(copied)
                has_uncopied_files &= not all_copied
            finally:
                if not all_copied and spec.name and (has_uncopied_files or job.sandbox):
                    print_notice(
                        f"the sandbox is kept as {spec.name}; copy from it with `codriver sandbox "
                        f"cp {spec.name}:PATH .`, then `codriver sandbox rm {spec.name}`"
                    )
        return status or int(not all_copied)


async def _require_persistent_sandbox(name: str | None, spec: SandboxSpec) -> None:
    if name is None:
        raise UsageError("--continue needs --sandbox NAME; `codriver sandbox list` has the names")
    if name not in [sandbox.name for sandbox in await list_persistent_sandboxes(spec)]:
        raise UsageError(f"--continue: there is no sandbox {name}; see `codriver sandbox list`")


def _merge_tasks(earlier: Task, order: Task, earlier_id: int) -> Task:
    """Returns the task that the record shows for a continuation."""
    title = textwrap.shorten(earlier.text, 120, placeholder="…")
    checks = tuple(dict.fromkeys([*earlier.checks, *order.checks]))
    return Task(f"{order.text}\n(continues task {earlier_id}: {title})", checks)


def _create_event_printer(job: Job) -> Callable[[TaskEvent], None]:
    if job.output_format == "events":
        return lambda event: _print_json(msgspec.to_builtins(event))
    console, is_interactive = Console(stderr=True), sys.stderr.isatty()

    def print_event(event: TaskEvent) -> None:
        # Unreported, a connection that the scope blocked looks like the target's own firewall.
        if is_interactive or isinstance(event, Blocked | FindingReported):
            console.print_entry(Entry(0, 0, 1, event))

    return print_event


def _print_result(job: Job, result: Result) -> int:
    failed = result.reason in SERVICE_FAILURES
    if job.output_format:
        tag = {"type": "result"} if job.output_format == "events" else {}
        _print_json(tag | msgspec.to_builtins(result))
    elif not failed:
        Console().print_text(format_verdict(result), OUTCOME_COLOURS[result.outcome])
        if result.review or result.evidence:
            Console(stderr=True).print_text("\n".join(result.format_explanation()))
    if failed:
        print_notice(result.summary)
        return ServiceError.exit_status
    return int(not result.succeeded)


async def _copy_out(sandbox: AsyncSandbox, recorder: CliRecorder, path: str) -> bool:
    """Returns False on failure, so that one missing file does not prevent the other copies."""
    from codriver.sandbox.copying import copy_out

    source = posixpath.join(WORKSPACE, path)
    try:
        copied = await copy_out(sandbox, source, Path.cwd())
        recorder.record_copy("download", source, copied.path)
    except CodriverError as error:
        print_notice(f"--copy-out {path}: {error}")
        return False
    print_notice(str(copied))
    return True


def _print_json(value: object) -> None:
    print(json.dumps(value), flush=True)
