"""The tool that runs a command in a terminal."""

from functools import partial
from typing import Annotated, Any, Self

from msgspec import Meta

from codriver.bridge.harness import events
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.shell_syntax import SimpleCommand, parse_commands, tokenize_command
from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools import terminals
from codriver.bridge.harness.tools.base import (
    CallDescription,
    CallRefused,
    NonBlankText,
    Tool,
    ToolContext,
)
from codriver.bridge.models.protocol import ToolDefinition
from codriver.prompts import load_table, render_prompt
from codriver.sandbox.protocol import TerminalError

DESCRIPTIONS = load_table("tools")
TERMINAL_TEXTS = load_table("terminals")


class RunShell(Tool, frozen=True):
    name = "run_shell"
    description = DESCRIPTIONS[name]
    is_shell = True

    command: NonBlankText
    timeout: Annotated[float, Meta(description=DESCRIPTIONS["run_shell_timeout"])] | None = None
    terminal: Annotated[str, Meta(description=TERMINAL_TEXTS["run_shell_terminal"])] | None = None
    wait: Annotated[float, Meta(ge=0, description=TERMINAL_TEXTS["run_shell_wait"])] | None = None

    @classmethod
    def get_definition(cls) -> ToolDefinition:
        """Models are asked for an integer `timeout`, although a fraction is accepted."""
        definition = super().get_definition()
        definition.parameters["properties"]["timeout"]["type"] = "integer"
        return definition

    @classmethod
    def normalize_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if isinstance(command := arguments.get("command"), str):
            return arguments | {"command": tokenize_command(command)}
        return arguments

    def describe_call(self) -> CallDescription:
        return CallDescription(self.command, is_command=True)

    def format_as_text(self) -> str:
        return f"```bash\n{self.command}\n```"

    def get_commands(self) -> tuple[SimpleCommand, ...]:
        return parse_commands(self.command)

    async def prepare(self, context: ToolContext) -> Self:
        terminal = self.terminal or context.sandbox.default_terminal
        if context.uses_terminals and (
            command := terminals.get_running_command(context.sandbox, terminal)
        ):
            raise CallRefused(
                render_prompt("terminals.busy", terminal=terminal, command=command[:200])
            )
        return self

    async def build_preview(self, context: ToolContext) -> str:
        return f"# in terminal {self.terminal!r}\n{self.command}" if self.terminal else self.command

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        has_timeout = bool(self.timeout and self.timeout > 0)
        timeout = min(self.timeout or 0 if has_timeout else context.timeout, context.max_timeout)
        is_plain = not self.terminal and self.wait is None
        try:
            if not context.uses_terminals or (is_plain and has_timeout):
                return await self._run_to_completion(context, timeout)
            # The default timeout must not kill a listener that the model means to keep.
            return await self._start_command(context, timeout if is_plain or has_timeout else None)
        except TerminalError as error:
            return terminals.build_refusal_record(context, error)

    async def _run_to_completion(self, context: ToolContext, timeout: float) -> ToolCallRecord:
        terminal = context.sandbox.default_terminal
        result = await context.sandbox.run(
            self.command,
            timeout,
            on_output=partial(terminals.stream_output, context),
            on_input=partial(_offer_prompt, context, terminal),
        )
        note = render_prompt("tools.timed_out", seconds=timeout)
        return terminals.build_result_record(context, self.command, terminal, result, note)

    async def _start_command(self, context: ToolContext, timeout: float | None) -> ToolCallRecord:
        terminal = self.terminal or context.sandbox.default_terminal
        wait = terminals.DEFAULT_WAIT_SECONDS if self.wait is None else self.wait
        update = await context.sandbox.start_command(
            self.command,
            terminal,
            min(wait, context.max_timeout),
            timeout,
            on_output=partial(terminals.stream_output, context),
            # The model answers every other prompt.
            on_input=lambda is_secret: is_secret and _offer_prompt(context, terminal, is_secret),
            is_attended=context.hooks.is_attended(),
        )
        return terminals.build_update_record(context, update, timeout)


def _offer_prompt(context: ToolContext, terminal: str, is_secret: bool) -> bool:
    """Returns whether a person may answer the prompt."""
    if is_attended := context.hooks.is_attended():
        context.hooks.emit_event(events.InputWanted(is_secret, terminal))
    return is_attended


def get_shell_command(step: Step) -> str | None:
    """Returns the command line of `step`, or None if it is a call to another tool."""
    return step.arguments.get("command") if step.tool == RunShell.name else None
