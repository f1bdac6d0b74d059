"""The tool that searches a task's own steps, whose messages compaction may have removed."""

from typing import Annotated

from msgspec import Meta

from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools.base import MAX_STEP_OUTPUT, CallDescription, Tool, ToolContext
from codriver.prompts import load_table, render_prompt
from codriver.sandbox.output import truncate_middle

DESCRIPTIONS = load_table("tools")
MAX_HEADING_LENGTH = 200


class SearchSteps(Tool, frozen=True):
    name = "search_steps"
    description = DESCRIPTIONS[name]
    is_read_only = True

    text: Annotated[str, Meta(description=DESCRIPTIONS["search_text"])] | None = None
    step: Annotated[int, Meta(description=DESCRIPTIONS["search_step"])] | None = None

    def describe_call(self) -> CallDescription:
        return CallDescription(self.text or f"step {self.step}")

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        query, lines = (self.text or "").casefold(), []
        for number, step in enumerate(context.state.steps, 1):
            if step.tool == self.name or (self.step and number != self.step):
                continue
            call = " ".join([step.tool, *map(str, step.arguments.values())])
            matches = [line for line in step.output.splitlines() if query in line.casefold()]
            if query in call.casefold():
                matches = step.output.splitlines()
            elif not matches:
                continue
            status = step.not_run or f"exit={step.exit_code}"
            lines += [f"step {number} ({status}): {call[:MAX_HEADING_LENGTH]}", *matches]
        output = "\n".join(lines) or render_prompt("tools.search_no_match")
        return context.build_record(0, truncate_middle(output, MAX_STEP_OUTPUT))
