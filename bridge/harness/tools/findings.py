"""The tool with which the model reports a finding."""

from typing import Annotated, Self

from msgspec import Meta, field

from codriver.bridge.harness.events import FindingReported
from codriver.bridge.harness.findings import (
    MAX_EVIDENCE_COUNT,
    Finding,
    Line,
    Paragraphs,
    Severity,
    Target,
)
from codriver.bridge.harness.result import Step
from codriver.bridge.harness.state import ToolCallRecord
from codriver.bridge.harness.tools.base import CallDescription, CallRefused, Tool, ToolContext
from codriver.prompts import load_table, render_prompt

MAX_FINDINGS_PER_TASK = 200
MAX_LISTED_STEPS = 15
DESCRIPTIONS = load_table("findings")


class ReportFinding(Tool, frozen=True):
    name = "report_finding"
    description = DESCRIPTIONS[name]
    is_read_only = True

    title: Line
    severity: Severity
    # `target` and `description` are attributes of `Tool`.
    location: Annotated[Line, Meta(description=DESCRIPTIONS["target"])] = field(name="target")
    details: Annotated[Paragraphs, Meta(description=DESCRIPTIONS["description"])] = field(
        name="description"
    )
    remediation: Paragraphs
    evidence: Annotated[
        list[int], Meta(max_length=MAX_EVIDENCE_COUNT, description=DESCRIPTIONS["evidence"])
    ]

    def describe_call(self) -> CallDescription:
        return CallDescription(self.title)

    async def prepare(self, context: ToolContext) -> Self:
        state = context.state
        steps = {number: step for number, step in enumerate(state.steps, 1) if is_citable(step)}
        invalid = [number for number in self.evidence if number not in steps]
        if invalid or not self.evidence:
            latest = [
                (number, f"{step.tool} {' '.join(map(str, step.arguments.values()))[:80]!r}")
                for number, step in list(steps.items())[-MAX_LISTED_STEPS:]
            ]
            raise CallRefused(render_prompt("findings.bad_evidence", invalid=invalid, steps=latest))
        if len(state.findings) >= MAX_FINDINGS_PER_TASK:
            raise CallRefused(render_prompt("findings.too_many", limit=MAX_FINDINGS_PER_TASK))
        return self

    async def execute(self, context: ToolContext) -> ToolCallRecord:
        finding = Finding(
            self.title,
            self.severity,
            Target(self.location),
            self.details,
            self.remediation,
            sorted(set(self.evidence)),
        )
        if finding not in context.state.findings:
            context.hooks.emit_event(FindingReported(finding))
            context.state.findings.append(finding)
        return context.build_record(0, render_prompt("findings.recorded"))


def is_citable(step: Step) -> bool:
    """A call that did not run shows nothing, and one finding is no evidence for another."""
    return not step.not_run and step.tool != ReportFinding.name
