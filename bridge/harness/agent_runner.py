"""Runs a task whose tool calls come from an external agent instead of a model."""

from collections.abc import Sequence
from typing import Protocol

from codriver.bridge.harness.executor import ToolExecutor
from codriver.bridge.harness.hooks import TaskHooks
from codriver.bridge.harness.profile import ModelProfile, RunConfig
from codriver.bridge.harness.result import Reason, Result, Step, Verdict
from codriver.bridge.harness.runner import TaskRunner
from codriver.bridge.harness.state import Paused, TaskState
from codriver.bridge.models.protocol import Message, Model, ModelCapabilities, ToolCall
from codriver.prompts import render_prompt
from codriver.sandbox.protocol import TaskSandbox

AGENT_CAPABILITIES = ModelCapabilities(supports_tools=True, context_tokens=128_000)


class CallSource(Protocol):
    async def receive_call(self) -> ToolCall | None:
        """Returns None when the task must end."""

    def send_result(self, step: Step, text: str) -> None: ...


class AgentExecutor(ToolExecutor):
    """Scans no files, because no verifier reads the changes. The checkpoints record them."""

    tracks_files = False

    def save_progress(self, state: TaskState) -> None:
        """No restart resumes the task, so only a pause and an ending store its state."""

    def describe_progress(self, state: TaskState) -> str:
        return render_prompt("mcp.step", step=state.step_count)

    async def collect_deferred_notes(self, state: TaskState) -> tuple[str, ...]:
        note_count = len(state.records[-1].notes)
        await super()._collect_side_effects(state)
        return state.records[-1].notes[note_count:]

    async def _collect_side_effects(self, state: TaskState) -> None:
        """A silent success has no error to explain, so it does not wait for the firewall."""
        record = state.records[-1]
        if record.step.exit_code != 0 or record.step.output or record.failures:
            await super()._collect_side_effects(state)


class AgentRunner(TaskRunner):
    """Has no budget, loop detection or verifiers. `state.messages` holds only unsent text."""

    _executor: AgentExecutor

    def __init__(
        self,
        model: Model,
        sandbox: TaskSandbox,
        config: RunConfig,
        hooks: TaskHooks,
        source: CallSource,
    ) -> None:
        super().__init__(model, sandbox, config, hooks)
        self._executor = AgentExecutor(sandbox, config, hooks)
        self._profile = ModelProfile(AGENT_CAPABILITIES)
        self._source = source

    async def continue_task(
        self,
        state: TaskState,
        text: str = "",
        author: str = "",
        notes: Sequence[str] = (),
        checks: Sequence[str] = (),
    ) -> Result | Paused:
        state.pending_calls, state.approval_target, state.seconds = [], None, 0
        state.messages = [message for message in state.messages if message.role == "user"]
        return await self._run_loop(state, lambda: self.run_turn(state))

    async def run_turn(self, state: TaskState) -> Verdict | Paused | None:
        if not (call := await self._source.receive_call()):
            return Verdict(Reason.EXTERNAL_AGENT, "an external agent's task gets no verdict")
        state.messages.append(Message("assistant", "", (call,)))
        state.pending_calls = [call]
        return await self._execute_tool_calls(state)

    async def _select_profile(self, state: TaskState) -> None:
        """The profile is fixed, so the task needs no model server."""

    async def _add_task_message(self, state: TaskState) -> None:
        state.scope = tuple(self._sandbox.scope)

    def _allows_turn(self, state: TaskState) -> bool:
        return True

    async def _execute_tool_calls(self, state: TaskState) -> Paused | None:
        if state.pending_calls:
            await self._wait_for_terminal(state)
            if paused := await self._executor.execute_next_call(state, self._profile):
                return paused
        step = state.records[-1].step
        await self._deliver_updates(state)
        messages = sorted(state.messages, key=lambda message: message.role != "tool")
        self._source.send_result(step, "\n".join(it.content for it in messages if it.content))
        state.messages = []
        for note in await self._executor.collect_deferred_notes(state):
            state.add_user_message(note)
        return None
