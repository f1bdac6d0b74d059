"""The loop: query the model, execute its tool calls, and verify its report."""

import copy
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from msgspec.structs import replace

from codriver.bridge.harness import events
from codriver.bridge.harness.context import messages, steering
from codriver.bridge.harness.context.prompt import PromptSender
from codriver.bridge.harness.executor import ToolExecutor
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.lifecycle import TaskLifecycle
from codriver.bridge.harness.loop_detection import detect_loop
from codriver.bridge.harness.profile import ModelProfile, RunConfig
from codriver.bridge.harness.result import Reason, Result, Verdict
from codriver.bridge.harness.state import Paused, TaskState, UserMessage
from codriver.bridge.harness.task import Task
from codriver.bridge.harness.tools.base import CallRejected, Tool
from codriver.bridge.harness.tools.terminals import get_current_terminal, record_ended_commands
from codriver.bridge.harness.verification.completion import build_budget_verdict
from codriver.bridge.harness.verification.pipeline import verify_task
from codriver.bridge.harness.verification.verifier import VerificationContext, get_last_output
from codriver.bridge.models.protocol import (
    Model,
    ModelError,
    ModelResponse,
    ToolsUnsupported,
)
from codriver.errors import UsageError
from codriver.prompts import render_prompt
from codriver.sandbox.protocol import SandboxError, TaskSandbox


class TaskRunner:
    """Runs one task, through any pauses for an approval or an answer."""

    _profile: ModelProfile

    def __init__(
        self, model: Model, sandbox: TaskSandbox, config: RunConfig, hooks: TaskHooks | None = None
    ) -> None:
        self._model = model
        self._sandbox = sandbox
        self._config = config
        self._hooks = hooks or TaskHooks()
        self._executor = ToolExecutor(sandbox, config, self._hooks)
        self._sender = PromptSender(model, config.compactor, self._hooks)
        self._lifecycle = TaskLifecycle()
        self._host_tools: Sequence[type[Tool]] | None = None

    @property
    def stop_verdict(self) -> Verdict | None:
        return self._lifecycle.stop_verdict

    async def run_task(self, task: Task) -> Result | Paused:
        state = TaskState(task=task, turn_budget=self._config.max_turns)
        return await self._run_loop(state, lambda: self._add_task_message(state))

    async def resume_task(
        self, state: TaskState, approved: bool = False, why: str = ""
    ) -> Result | Paused:
        """Decides the paused call, or reads the answer to the question.

        This consumes `state`, so that one approval runs one call.
        """
        if state.approval_target is None and not state.question:
            raise UsageError("no call is waiting for approval")
        resumed_state = copy.deepcopy(state)
        resumed_state.step_count = len(state.steps)
        state.approval_target, state.question = None, ""
        return await self._run_loop(
            resumed_state, lambda: self._apply_decision(resumed_state, approved, why)
        )

    async def continue_task(
        self,
        state: TaskState,
        text: str = "",
        author: str = "",
        notes: Sequence[str] = (),
        checks: Sequence[str] = (),
    ) -> Result | Paused:
        """Continues a saved task with a new budget. No call that `state` holds will run.

        `text` is an order, `notes` are the current facts, and `checks` are added to the task's.
        """
        state = copy.deepcopy(state)
        state.reset_budget(self._config.max_turns or state.turn_budget, self._config.max_tokens)
        state.task = replace(state.task, checks=tuple(dict.fromkeys([*state.task.checks, *checks])))
        state.checks, state.approval_target, state.verification.report = [], None, ""
        order = UserMessage("answer" if state.question else "order", author, text.strip())
        return await self._run_loop(state, lambda: self._add_continuation(state, order, notes))

    def stop_task(self, reason: Reason, detail: str) -> None:
        """Kills the running command. From now on, running or resuming gives a stopped result."""
        self._lifecycle.request_stop(Verdict(reason, detail))

    async def run_turn(self, state: TaskState) -> Verdict | Paused | None:
        """Runs one model turn. Returns None if the task continues."""
        await self._start_turn(state)
        response = await self._query_model(state)
        if response.tool_calls:
            await self._executor.queue_calls(state, self._profile, response.tool_calls)
            return await self._execute_tool_calls(state)
        if steering.has_unread_order(state, self._hooks):
            return None
        if question := steering.find_question(response):
            return self._ask_question(state, question)
        native = self._profile.uses_native_calls
        if messages.has_unexecuted_call(response, native) and state.allows_reminder():
            state.add_reminder(render_prompt("loop.nudge_not_run", native=native))
            self._hooks.emit_event(events.Nudged("the reply contained a command that did not run"))
            return None
        verdict = await self._verify_response(state, response)
        if steering.has_unread_order(state, self._hooks):
            return None
        if verdict.nudge and state.allows_nudge(verdict.reason):
            state.add_nudge(verdict.nudge)
            self._hooks.emit_event(events.Nudged(f"{verdict.detail}; the AI was asked to go on"))
            return None
        return verdict

    async def _run_loop(
        self, state: TaskState, first_step: Callable[[], Awaitable[Verdict | Paused | None]]
    ) -> Result | Paused:
        async def run_turns() -> Verdict | Paused:
            try:
                await self._select_profile(state)
                outcome = await first_step()
                while not outcome and self._allows_turn(state):
                    outcome = await self.run_turn(state)
                return outcome or await self._prefer_verified(state, build_budget_verdict(state))
            except ModelError as error:
                return Verdict(Reason.MODEL_ERROR, str(error))
            except SandboxError as error:
                return Verdict(Reason.SANDBOX_ERROR, str(error))

        start_time = monotonic()
        outcome = await self._lifecycle.run_worker(run_turns)
        await self._executor.record_interrupted_call(state)
        if not isinstance(outcome, Paused):
            with suppress(SandboxError):
                await self._report_ended_commands(state)
        state.seconds += monotonic() - start_time
        self._hooks.save_state(state)
        return outcome if isinstance(outcome, Paused) else state.to_result(outcome)

    async def _select_profile(self, state: TaskState) -> None:
        capabilities = await self._model.get_capabilities()
        self._profile = self._config.select_profile(capabilities, state.malformed_count)
        if self._host_tools is None and not self._profile.is_basic:
            self._host_tools = await self._hooks.load_tools()
        self._profile.add_tools(self._host_tools or ())

    def _allows_turn(self, state: TaskState) -> bool:
        """An order that arrives during the last turn earns one more, so that it is not ignored."""
        if not state.has_turns_left and steering.has_unread_order(state, self._hooks):
            state.turn_count = min(state.turn_count, state.turn_budget - 1)
        return state.has_turns_left

    def _reset_budget(self, state: TaskState) -> list[str]:
        """Returns the note that tells the model its budget."""
        max_turns = self._config.max_turns or self._profile.default_max_turns
        state.reset_budget(max_turns, self._config.max_tokens)
        note = render_prompt("loop.budget", turns=max_turns, tokens=state.token_limit)
        return [] if self._profile.is_basic else [note]

    def _describe_scope(self, state: TaskState) -> list[str]:
        if self._profile.is_basic:
            return []
        state.scope = tuple(self._sandbox.scope)
        return [render_prompt("loop.scope", scope=state.scope, is_change=False)]

    async def _add_task_message(self, state: TaskState) -> None:
        budget_notes = self._reset_budget(state)
        state.start_directory = self._sandbox.cwd
        state.initial_files = await self._profile.stat_initial_files(state, self._sandbox)
        notes = self._profile.describe_environment(state, self._sandbox)
        notes += self._describe_scope(state)
        task_index = []
        if not self._profile.is_basic:
            task_index = messages.build_task_index(state.task, self._profile.token_budget // 8)
        instructions = self._config.instructions
        state.messages.append(
            messages.build_task_message(state.task, notes + budget_notes, instructions, task_index)
        )

    async def _add_continuation(
        self, state: TaskState, order: UserMessage, notes: Sequence[str]
    ) -> None:
        if not state.messages:
            await self._add_task_message(state)
        self._executor.answer_abandoned_calls(state, self._profile)
        place = render_prompt("loop.place", cwd=self._sandbox.cwd, system=self._sandbox.system)
        check_notes = (render_prompt("loop.check", check=check) for check in state.task.checks)
        state.latest_notes = [*notes, *self._describe_scope(state), *check_notes]
        current_notes = [*state.latest_notes, place, *self._reset_budget(state)]
        state.add_user_message(render_prompt("loop.continued", notes=current_notes))
        # The unread messages are older than `order`, which must override them.
        steering.deliver_user_messages(state, self._hooks)
        if order.text:
            steering.add_user_message(state, order)

    async def _apply_decision(
        self, state: TaskState, approved: bool, why: str
    ) -> Verdict | Paused | None:
        if state.question:
            # The question's turn is refunded, so that an answer can always be acted on.
            state.turn_count -= 1
        elif not self._executor.drop_calls_on_order(state) and not approved:
            state.approval_target = None
            rejection = CallRejected(render_prompt("tools.rejected", why=why))
            await self._executor.refuse_next_call(state, self._profile, rejection)
        return await self._execute_tool_calls(state)

    async def _start_turn(self, state: TaskState) -> None:
        await self._wait_for_terminal(state)
        await self._deliver_updates(state)
        if state.question:
            state.question = state.verification.report = ""
        state.turn_count += 1
        if state.tokens_left is not None and state.tokens_left < 2 * state.last_turn_tokens:
            state.is_token_limited = True
        if not state.has_turns_left and state.records:
            state.add_user_message(render_prompt("loop.wind_down"))
        self._hooks.save_state(state)
        self._hooks.emit_event(events.TurnStarted(state.turn_count, state.turn_budget))

    async def _deliver_updates(self, state: TaskState) -> None:
        """Adds a message for each thing that happened since the last turn."""
        for commands in state.typed_commands[state.reported_count :]:
            state.add_user_message(render_prompt("loop.took_over", ran=commands))
        state.reported_count = len(state.typed_commands)
        await self._report_ended_commands(state)
        steering.deliver_scope_change(state, self._sandbox.scope)
        steering.deliver_user_messages(state, self._hooks)

    async def _query_model(self, state: TaskState) -> ModelResponse:
        response = await self._request_response(state)
        tools, native = self._profile.tools.definitions, self._profile.uses_native_calls
        response = messages.record_response(state, response, tools, native)
        if text := response.text.strip():
            self._hooks.emit_event(events.ModelSaid(text))
        return response

    async def _request_response(self, state: TaskState) -> ModelResponse:
        """Retries with the text protocol if the server rejects tools."""
        await self._select_profile(state)
        was_native = self._profile.uses_native_calls
        try:
            return await self._sender.request_response(state, self._profile)
        except ToolsUnsupported:
            await self._select_profile(state)
            if self._profile.uses_native_calls == was_native:
                raise
            return await self._sender.request_response(state, self._profile)

    async def _execute_tool_calls(self, state: TaskState) -> Verdict | Paused | None:
        while not self._executor.drop_calls_on_order(state):
            if loop_description := detect_loop(state.recent_records):
                verdict = Verdict(Reason.BREAKER, loop_description, get_last_output(state))
                return await self._prefer_verified(state, verdict)
            if not state.pending_calls:
                break
            await self._wait_for_terminal(state)
            if paused := await self._executor.execute_next_call(state, self._profile):
                return paused
        return None

    def _ask_question(self, state: TaskState, question: str) -> Verdict | Paused:
        state.question = state.verification.report = question
        if self._hooks.can_answer():
            return Paused(state)
        return Verdict(Reason.NEEDS_INPUT, "the model asked, and nobody can answer", question)

    async def _verify_response(self, state: TaskState, response: ModelResponse) -> Verdict:
        await self._wait_for_terminal(state)
        await self._report_ended_commands(state)
        context = VerificationContext(
            state,
            response,
            self._sandbox,
            self._config.timeout,
            self._profile.uses_native_calls,
            open_reviewer=partial(self._config.open_reviewer, self._model),
        )
        return await verify_task(self._profile.verifiers, context)

    async def _prefer_verified(self, state: TaskState, stop_verdict: Verdict) -> Verdict:
        """A model may continue after its work is complete, so passing checks override a limit."""
        if state.task.checks:
            verdict = await self._verify_response(state, ModelResponse(text=""))
            if verdict.reason is Reason.CHECKS_PASSED:
                return verdict
        return stop_verdict

    async def _report_ended_commands(self, state: TaskState) -> None:
        """Adds no message between a call and its result, which servers reject."""
        texts = await record_ended_commands(state, self._sandbox)
        if not messages.get_unanswered_calls(state.messages):
            for text in texts:
                state.add_user_message(text)

    async def _wait_for_terminal(self, state: TaskState) -> None:
        if commands := await self._hooks.wait_for_terminal(get_current_terminal(state)):
            state.typed_commands.append(commands)
