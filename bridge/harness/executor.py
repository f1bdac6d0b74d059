"""Executes a task's pending tool calls, and records their results and side effects."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from codriver.bridge.harness import events
from codriver.bridge.harness.context.messages import build_result_message, get_unanswered_calls
from codriver.bridge.harness.context.steering import has_unread_order
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.profile import ModelProfile, RunConfig
from codriver.bridge.harness.result import NotRun, Step
from codriver.bridge.harness.state import Paused, TaskState, ToolCallRecord
from codriver.bridge.harness.tools import registry
from codriver.bridge.harness.tools.base import CallRefused, MalformedCall, Tool, ToolContext
from codriver.bridge.harness.tools.failures import build_tool_failure
from codriver.bridge.harness.tools.files import FileTool
from codriver.bridge.harness.verification.file_evidence import record_original_texts
from codriver.bridge.models.protocol import Message, ToolCall
from codriver.prompts import load_table, render_prompt
from codriver.sandbox.output import printable
from codriver.sandbox.protocol import ChangeScan, SandboxError, TaskSandbox

MAX_CALLS_PER_RESPONSE = 16
INTERRUPTED_NOTE = load_table("tools")["interrupted"]


class ToolExecutor:
    tracks_files = True

    def __init__(self, sandbox: TaskSandbox, config: RunConfig, hooks: TaskHooks) -> None:
        self._sandbox = sandbox
        self._config = config
        self._hooks = hooks
        self._running_call: ToolContext | None = None
        # Taken before a call that may change files.
        self._file_scan: ChangeScan | None = None
        self._has_side_effects = False

    async def queue_calls(
        self, state: TaskState, profile: ModelProfile, calls: Sequence[ToolCall]
    ) -> None:
        state.pending_calls = list(calls)
        if len(calls) > MAX_CALLS_PER_RESPONSE:
            # One refusal answers the entire response, so that the excess does not fill the context.
            del state.pending_calls[1:]
            state.duplicate_counts = {}
            state.messages[-1] = replace(state.messages[-1], calls=(calls[0],))
            message = render_prompt(
                "tools.too_many_calls", count=len(calls), limit=MAX_CALLS_PER_RESPONSE
            )
            await self.refuse_next_call(state, profile, CallRefused(message))

    async def execute_next_call(self, state: TaskState, profile: ModelProfile) -> Paused | None:
        """Validates the first pending call, then runs it or pauses for approval."""
        call = state.pending_calls[0]
        context = ToolContext(
            call=call,
            state=state,
            sandbox=self._sandbox,
            hooks=self._hooks,
            timeout=self._config.timeout,
            max_timeout=self._config.max_timeout,
            page_size=profile.output_limit,
            uses_terminals=not profile.is_basic,
            approved_target=state.approval_target,
        )
        state.approval_target = None
        try:
            tool = profile.adjust_call(profile.tools.parse_call(call), self._config.timeout)
            await profile.validate_call(tool, context)
            tool = await tool.prepare(context)
            _refuse_write_after_unseen_read(tool, state)
        except CallRefused as refusal:
            if isinstance(refusal, MalformedCall) and call.name in registry.BASIC_ARGUMENTS:
                state.malformed_count += 1
            await self.refuse_next_call(state, profile, refusal)
            return None
        is_exempt = tool.is_read_only or context.approved_target is not None
        if not is_exempt and self._hooks.requires_approval():
            preview = printable(await tool.build_preview(context))
            if self.drop_calls_on_order(state):
                return None
            state.approval_target, state.awaiting_checked = tool.target, True
            return Paused(state, call.name, preview)
        file_scan = None
        if self.tracks_files and not tool.is_read_only:
            await record_original_texts(state, self._sandbox, call)
            file_scan = await self._sandbox.scan_files()
        # Nothing may be awaited between this check and the start of the call.
        if self.drop_calls_on_order(state):
            return None
        record = await self._execute_tool(tool, context, file_scan)
        notes = dict.fromkeys([*record.notes, *profile.explain_failures(record, self._sandbox)])
        await self._complete_call(state, profile, replace(record, notes=tuple(notes)))
        return None

    async def refuse_next_call(
        self, state: TaskState, profile: ModelProfile, refusal: CallRefused
    ) -> None:
        call = state.pending_calls[0]
        path = str(call.arguments.get("path", ""))
        record = ToolCallRecord(
            step=self._report_not_run(call, str(refusal), refusal.not_run),
            ran=False,
            failures=(build_tool_failure(call.name, path, refusal.failure_kind),),
            notes=refusal.notes,
            page=refusal.page,
        )
        await self._complete_call(state, profile, record)

    def drop_calls_on_order(self, state: TaskState) -> bool:
        """Drops the pending calls if an order is unread, and returns whether one is."""
        if is_unread := has_unread_order(state, self._hooks):
            self._drop_calls(state, state.pending_calls, render_prompt("tools.dropped_by_order"))
        return is_unread

    def answer_abandoned_calls(self, state: TaskState, profile: ModelProfile) -> None:
        """Gives a result to each call that the task's ending left without one. Runs none."""
        calls = get_unanswered_calls(state.messages)
        if calls and state.started_record_index is not None:
            call = calls.pop(0)
            if state.started_record_index == len(state.records):
                step = Step(call.name, call.arguments, None, "")
                state.add_record(ToolCallRecord(step=step, notes=(INTERRUPTED_NOTE,)))
            message = build_result_message(call, state.records[-1], (), profile.output_limit)
            state.messages.append(message)
        state.started_record_index = None
        self._drop_calls(state, calls, render_prompt("tools.dropped_by_ending"))

    async def record_interrupted_call(self, state: TaskState) -> None:
        """Records the partial output of a call that a stop or a service failure interrupted."""
        if context := self._running_call:
            self._running_call = None
            output = context.partial_output.take_text()
            state.add_record(context.build_record(None, output, notes=(INTERRUPTED_NOTE,)))
            self._hooks.emit_event(events.CallFinished(state.records[-1].step))
            with suppress(SandboxError):
                await self._collect_side_effects(state)

    def save_progress(self, state: TaskState) -> None:
        self._hooks.save_state(state)

    def describe_progress(self, state: TaskState) -> str:
        return render_prompt(
            "tools.progress",
            step=state.step_count,
            turns=state.turn_budget - state.turn_count,
            tokens=state.tokens_left,
        )

    async def _execute_tool(
        self, tool: Tool, context: ToolContext, file_scan: ChangeScan | None
    ) -> ToolCallRecord:
        self._file_scan, self._has_side_effects = file_scan, not tool.is_read_only
        context.state.started_record_index = len(context.state.records)
        self.save_progress(context.state)
        self._hooks.emit_event(events.CallStarted(context.call.name, context.call.arguments))
        self._running_call = context
        record = await tool.execute(context)
        self._running_call = None
        self._hooks.emit_event(events.CallFinished(record.step))
        return record

    async def _complete_call(
        self, state: TaskState, profile: ModelProfile, record: ToolCallRecord
    ) -> None:
        """Records the result of the first pending call, and adds the message that reports it."""
        # Appended first, so that a stop during the file scan keeps the step.
        state.add_record(record)
        await self._collect_side_effects(state)
        call = state.pending_calls.pop(0)
        # The later calls of a response may depend on this one, as `rm *` depends on `cd build`.
        skipped_calls: list[ToolCall] = []
        if record.failures or (record.step.exit_code != 0 and not record.step.running):
            skipped_calls, state.pending_calls = state.pending_calls, []
        feedback = await profile.build_feedback(state, self._sandbox)
        if duplicate_count := state.duplicate_counts.get(call.id):
            feedback.insert(0, render_prompt("tools.duplicates", count=duplicate_count))
        if not profile.is_basic:
            feedback.append(self.describe_progress(state))
        record = state.records[-1]
        state.messages.append(build_result_message(call, record, feedback, profile.output_limit))
        state.started_record_index = None
        skipped_steps = self._skip_calls(state, skipped_calls, render_prompt("tools.skipped"))
        state.records[-1] = replace(record, skipped=skipped_steps)
        state.step_count += len(skipped_steps)
        self.save_progress(state)

    def _drop_calls(self, state: TaskState, calls: Sequence[ToolCall], output: str) -> None:
        """A dropped call is not a failure: the model may no longer need it."""
        for step in self._skip_calls(state, calls, output):
            state.add_record(ToolCallRecord(step=step, ran=False))
        state.pending_calls, state.approval_target = [], None
        state.redirected_at = len(state.records)

    def _skip_calls(
        self, state: TaskState, calls: Sequence[ToolCall], output: str
    ) -> tuple[Step, ...]:
        state.messages.extend(Message("tool", output, answers=call) for call in calls)
        return tuple(self._report_not_run(call, output, "skipped") for call in calls)

    async def _collect_side_effects(self, state: TaskState) -> None:
        """Adds the changed paths, and the targets that the firewall blocked, to the last record."""
        earlier_scan, self._file_scan = self._file_scan, None
        has_side_effects, self._has_side_effects = self._has_side_effects, False
        if not has_side_effects:
            return
        changed_paths = []
        if earlier_scan is not None:
            changed_paths = (await self._sandbox.scan_files()).list_changed_since(earlier_scan)
        notes = state.records[-1].notes
        if targets := await self._sandbox.collect_blocked_targets():
            self._hooks.emit_event(events.Blocked(targets))
            notes += (render_prompt("tools.blocked", targets=targets[:10]),)
        state.records[-1] = replace(state.records[-1], changed=tuple(changed_paths), notes=notes)

    def _report_not_run(self, call: ToolCall, output: str, not_run: NotRun) -> Step:
        step = Step(call.name, call.arguments, None, output, not_run)
        self._hooks.emit_event(events.CallFinished(step))
        return step


def _refuse_write_after_unseen_read(tool: Tool, state: TaskState) -> None:
    """The content of such a write was generated before the data that it may depend on."""
    if not isinstance(tool, FileTool) or tool.is_read_only:
        return
    for message, record in zip(reversed(state.messages), reversed(state.records), strict=False):
        if message.role != "tool":
            return
        commands = registry.get_commands(record)
        is_read = all(it.is_read_only and it.operands and not it.prints_literal for it in commands)
        if record.page or (commands and is_read and record.step.output):
            raise CallRefused(render_prompt("tools.write_after_read"))
