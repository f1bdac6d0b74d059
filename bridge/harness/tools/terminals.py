"""The tool that types into a running command, and the records of commands that outlast a call."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from codriver.bridge.harness import events
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.tools.base import MAX_STEP_OUTPUT, CallDescription, Tool, ToolContext
from codriver.bridge.harness.tools.failures import build_tool_failure, find_failures
from codriver.prompts import load_table, render_prompt
from codriver.sandbox.output import printable, truncate_middle
from codriver.sandbox.protocol import CommandResult, CommandUpdate, TaskSandbox, TerminalError

DESCRIPTIONS = load_table("terminals")
DEFAULT_WAIT_SECONDS = 20
DEFAULT_INPUT_WAIT_SECONDS = 5
MAX_ENDED_OUTPUT = 2000
CTRL_C = "\x03"
INTERRUPTED_EXIT_CODE = 130


class SendInput(Tool, frozen=True):
    name = "send_input"
    description = DESCRIPTIONS[name]
    is_shell = True

    terminal: Annotated[str, Meta(description=DESCRIPTIONS["send_input_terminal"])]
    text: Annotated[str, Meta(description=DESCRIPTIONS["send_input_text"])] | None = None
    wait: Annotated[float, Meta(ge=0, description=DESCRIPTIONS["send_input_wait"])] | None = None

    def describe_call(self) -> CallDescription:
        return CallDescription(f"{self.terminal}: {self.text!r}" if self.text else self.terminal)

    async def build_preview(self, context: ToolContext) -> str:
        command = get_running_command(context.sandbox, self.terminal) or "nothing"
        action = f"type {self.text!r}" if self.text else "wait"
        return f"{action} in terminal {self.terminal}, which runs: {command}"

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        default_wait = DEFAULT_INPUT_WAIT_SECONDS if self.text else DEFAULT_WAIT_SECONDS
        try:
            update = await context.sandbox.send_input(
                self.terminal,
                self.text or "",
                min(default_wait if self.wait is None else self.wait, context.max_timeout),
                on_output=lambda text: stream_output(context, text),
                is_attended=context.hooks.is_attended(),
            )
        except TerminalError as error:
            return build_refusal_record(context, error)
        record = build_update_record(context, update)
        if not update.result:
            return record
        if CTRL_C in (self.text or "") and update.result.exit_code == INTERRUPTED_EXIT_CODE:
            # Ctrl-C is how a server or a listener is meant to end.
            record = replace(record, failures=())
        for index, started in enumerate(context.state.records):
            if started.command_id == update.command_id:
                context.state.records[index] = _end_record(started, update.result, output="")
        return record


def get_running_command(sandbox: TaskSandbox, terminal: str) -> str | None:
    return next((it.command for it in sandbox.list_terminals() if it.name == terminal), None)


def get_current_terminal(state: TaskState) -> str | None:
    """The terminal of the next call, or else of the last shell call. None is the task's own."""
    calls = [(call.name, call.arguments) for call in state.pending_calls[:1]]
    calls += [(it.step.tool, it.step.arguments) for it in reversed(state.records[-20:])]
    shell_arguments = (
        arguments for name, arguments in calls if name in ("run_shell", "send_input")
    )
    terminal = next(shell_arguments, {}).get("terminal")
    return terminal if isinstance(terminal, str) else None


def stream_output(context: ToolContext, text: str) -> None:
    context.partial_output.append(text.encode())
    context.hooks.emit_event(events.CallStreamed(text))


def build_result_record(
    context: ToolContext, command: str, terminal: str, result: CommandResult, timeout_note: str
) -> ToolCallRecord:
    """`timeout_note` explains a command that was killed."""
    prompt_file = "terminals" if context.uses_terminals else "tools"
    notes = [timeout_note] * result.timed_out
    notes += [render_prompt(f"{prompt_file}.wanted_input")] if result.wanted_input else []
    notes += [render_prompt("tools.shell_lost")] if result.shell_lost else []
    record = context.build_record(
        result.exit_code,
        truncate_middle(result.output.rstrip("\n"), MAX_STEP_OUTPUT, result.output_path),
        result.output_path,
        failures=find_failures(command, result),
        notes=tuple(notes),
    )
    return replace(record, step=replace(record.step, terminal=terminal))


def build_update_record(
    context: ToolContext, update: CommandUpdate, timeout: float | None = None
) -> ToolCallRecord:
    """`timeout` is the one that the call gave the command."""
    if update.result:
        note_key = "tools.timed_out" if timeout else "terminals.killed"
        note = render_prompt(note_key, seconds=timeout) if update.result.timed_out else ""
        return build_result_record(context, update.command, update.terminal, update.result, note)
    is_first = context.call.name != SendInput.name
    note = render_prompt(
        "terminals.running",
        terminal=update.terminal,
        is_screen=update.is_screen,
        is_waiting=update.is_waiting,
        timeout=timeout,
        is_first=is_first,
    )
    record = context.build_record(
        None,
        truncate_middle(update.output.rstrip("\n"), MAX_STEP_OUTPUT),
        notes=(note,),
        command_id=update.command_id if is_first else None,
    )
    return replace(record, step=replace(record.step, running=True, terminal=update.terminal))


def build_refusal_record(context: ToolContext, error: TerminalError) -> ToolCallRecord:
    record = context.build_record(
        None,
        render_prompt("terminals.refused", problem=error),
        ran=False,
        failures=(build_tool_failure(context.call.name, "", "was refused"),),
    )
    return replace(record, step=replace(record.step, not_run="refused"))


async def record_ended_commands(state: TaskState, sandbox: TaskSandbox) -> list[str]:
    """Adds late exit codes and failures to `state.records`. Returns a message for each."""
    messages = []
    for index, record in enumerate(state.records):
        if record.command_id is None:
            continue
        if not (result := await sandbox.poll_command(record.command_id)):
            continue
        command = record.step.arguments["command"]
        ended = _end_record(record, result, result.output)
        state.records[index] = replace(ended, failures=find_failures(command, result))
        message = render_prompt(
            "terminals.ended",
            terminal=record.step.terminal,
            command=printable(command[:200]),
            exit_code=result.exit_code,
            output=truncate_middle(result.output.strip(), MAX_ENDED_OUTPUT, result.output_path),
        )
        messages.append(message.replace("</output>", "<\\/output>", message.count("</output>") - 1))
    return messages


def _end_record(record: ToolCallRecord, result: CommandResult, output: str) -> ToolCallRecord:
    full_output = "\n".join(filter(None, [record.step.output, output.rstrip("\n")]))
    step = replace(
        record.step,
        running=False,
        exit_code=result.exit_code,
        output=truncate_middle(full_output, MAX_STEP_OUTPUT, result.output_path),
        output_path=result.output_path,
    )
    return replace(record, step=step, command_id=None)
