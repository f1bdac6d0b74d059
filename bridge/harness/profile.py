"""How the loop treats a model: its prompt, limits, call validation, feedback and verifiers."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from codriver import defaults
from codriver.bridge.harness.context.compaction import Compactor, SummarizingCompactor
from codriver.bridge.harness.context.messages import estimate_definition_tokens
from codriver.bridge.harness.loop_detection import is_repeated_call
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.tools.base import Tool, ToolContext
from codriver.bridge.harness.tools.registry import ToolSet, select_tools
from codriver.bridge.harness.tools.shell import RunShell
from codriver.bridge.harness.verification.exit_status import suggest_remediation
from codriver.bridge.harness.verification.pipeline import VERIFIERS
from codriver.bridge.harness.verification.verifier import ReviewerFactory, open_no_reviewer
from codriver.bridge.models.protocol import (
    Message,
    ModelCapabilities,
    ModelResponse,
    ToolDefinition,
)
from codriver.prompts import render_prompt
from codriver.sandbox.protocol import FileStatus, TaskSandbox

# A model below this size passes arbitrary timeouts, such as 1 or 2, to ordinary commands.
MIN_PARAMETERS_FOR_SHORT_TIMEOUT = 10_000_000_000
MIN_TIMEOUT_SECONDS = 30


class ModelProfile:
    """The default profile, for a capable model."""

    max_output_length = 12_000
    default_max_turns = defaults.CAPABLE_MAX_TURNS
    # A basic profile has three tools, and gets no step numbers, task index or summary request.
    is_basic = False
    uses_log_probability = False

    def __init__(self, capabilities: ModelCapabilities) -> None:
        # False selects the text protocol instead of the server's tool interface.
        self.uses_native_calls = capabilities.supports_tools
        self.max_response_tokens: int | None = None
        self.token_budget = capabilities.context_tokens * 3 // 4
        # In characters, so at most about a quarter of the context window.
        self.output_limit = min(self.max_output_length, self.token_budget)
        self.verifiers = list(VERIFIERS)
        self.tools: ToolSet = select_tools(self.is_basic)
        self._parameter_count = capabilities.parameter_count

    def add_tools(self, tools: Sequence[type[Tool]]) -> None:
        self.tools = select_tools(self.is_basic, tuple(tools))

    def get_native_tools(self) -> list[ToolDefinition]:
        return self.tools.definitions if self.uses_native_calls else []

    def get_message_budget(self) -> int:
        """Returns the tokens that remain for messages after the tool definitions."""
        return self.token_budget - estimate_definition_tokens(self.get_native_tools())

    def build_preamble(self) -> list[Message]:
        """Returns the messages that are the same for every task."""
        template = "loop.basic_system" if self.is_basic else "loop.system"
        text = render_prompt(template, native=self.uses_native_calls, tools=self.tools.definitions)
        return [Message("system", text)]

    def build_examples(self, state: TaskState) -> list[Message]:
        """Returns the messages between the preamble and the task."""
        return []

    async def generate_response(
        self, state: TaskState, request: Callable[[list[Message]], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        """`request` queries the model with the given examples between the preamble and the task."""
        return await request(self.build_examples(state))

    async def stat_initial_files(
        self, state: TaskState, sandbox: TaskSandbox
    ) -> dict[str, FileStatus]:
        return {}

    def describe_environment(self, state: TaskState, sandbox: TaskSandbox) -> list[str]:
        """Returns the notes that precede the task."""
        return [render_prompt("loop.place", cwd=state.start_directory, system=sandbox.system)]

    def adjust_call(self, tool: Tool, default_timeout: float) -> Tool:
        """Returns the call with the arguments that it will run with."""
        size = self._parameter_count or MIN_PARAMETERS_FOR_SHORT_TIMEOUT
        if size < MIN_PARAMETERS_FOR_SHORT_TIMEOUT and isinstance(tool, RunShell):
            min_timeout = min(MIN_TIMEOUT_SECONDS, default_timeout)
            if tool.timeout and tool.timeout < min_timeout:
                return replace(tool, timeout=min_timeout)
        return tool

    async def validate_call(self, tool: Tool, context: ToolContext) -> None:
        """Raises CallRefused if the call must not run. The tool's own validation follows."""

    def explain_failures(self, record: ToolCallRecord, sandbox: TaskSandbox) -> list[str]:
        """Returns notes on the failures that the exit code hides, and their remediations."""
        notes = []
        for failure in record.failures[:3]:
            code = failure.exit_code
            if code and code != record.step.exit_code:
                notes.append(render_prompt("tools.hidden", command=failure.command, exit_code=code))
            notes.append(suggest_remediation(code, sandbox.scope))
        return notes

    async def build_feedback(self, state: TaskState, sandbox: TaskSandbox) -> list[str]:
        """Returns the notes that follow the result of the last call."""
        return [render_prompt("tools.repeated")] if is_repeated_call(state.records) else []


class RunConfig(Struct, frozen=True, kw_only=True):
    # Called before each request, with the number of malformed calls so far.
    select_profile: Callable[[ModelCapabilities, int], ModelProfile]
    compactor: Compactor = SummarizingCompactor()
    open_reviewer: ReviewerFactory = open_no_reviewer
    # 0 selects the profile's default.
    max_turns: int = 0
    max_tokens: int | None = None
    # The standing instructions, which precede every task.
    instructions: str = ""
    timeout: float = defaults.COMMAND_TIMEOUT
    max_timeout: float = defaults.MAX_COMMAND_TIMEOUT
