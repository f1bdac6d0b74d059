"""A room's findings and hosts: a pure fold over its log."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from codriver.bridge.harness import events as h
from codriver.bridge.harness.findings import Finding, Severity
from codriver.bridge.harness.tools.findings import is_citable
from codriver.bridge.room import events as e
from codriver.bridge.views.event_view import AI, EventView, build_event_view
from codriver.bridge.views.host_table import HostTable

SEVERITIES: tuple[Severity, ...] = get_args(Severity)


class FindingRecord(Struct, frozen=True, kw_only=True):
    number: int
    # Its `evidence` holds seqs of the log, whoever reported it.
    finding: Finding
    status: Literal["proposed", "accepted", "dismissed"] = "proposed"
    reported_by: str
    reported_at: float
    task: int | None
    decided_by: str | None = None
    edited_by: str | None = None
    # The seq of the entry that last set `finding`.
    revision: int


class EvidenceStep(Struct, frozen=True):
    seq: int
    at: float
    task: int | None
    view: EventView


@dataclass
class FindingList:
    records: dict[int, FindingRecord] = field(default_factory=dict)
    # By task id: the seq of each step, in the order of `Result.steps`.
    step_seqs: dict[int, list[int]] = field(default_factory=dict)
    # By task id: the name of the agent that makes the task's calls in place of the AI.
    agent_names: dict[int | None, str] = field(default_factory=dict)
    hosts: HostTable = field(default_factory=HostTable)

    def list_by_severity(self) -> list[FindingRecord]:
        return sorted(self.records.values(), key=lambda it: SEVERITIES.index(it.finding.severity))

    def apply_entry(self, entry: e.Entry) -> None:
        match entry.event:
            case e.TaskQueued(by, is_agent=True):
                self.agent_names[entry.task] = by.name
            case h.CallFinished() if entry.task:
                self.step_seqs.setdefault(entry.task, []).append(entry.seq)
            case h.FindingReported(finding):
                seqs = self.step_seqs.get(entry.task or 0, [])
                evidence = [seqs[step - 1] for step in finding.evidence if step <= len(seqs)]
                reported_by = self.agent_names.get(entry.task, AI)
                self._add_record(entry, reported_by, replace(finding, evidence=evidence))
            case e.FindingAdded(by, finding):
                self._add_record(entry, by.name, finding)
            case e.FindingEdited(by, number, finding) if number in self.records:
                self.records[number] = replace(
                    self.records[number], finding=finding, edited_by=by.name, revision=entry.seq
                )
            case e.FindingDecided(by, number, status) if number in self.records:
                record = self.records[number]
                self.records[number] = replace(record, status=status, decided_by=by.name)
            case e.HostsRecorded(table):
                self.hosts = table

    def _add_record(self, entry: e.Entry, reported_by: str, finding: Finding) -> None:
        number = len(self.records) + 1
        self.records[number] = FindingRecord(
            number=number,
            finding=finding,
            reported_by=reported_by,
            reported_at=entry.at,
            task=entry.task,
            revision=entry.seq,
        )


def build_evidence_step(entry: e.Entry) -> EvidenceStep | None:
    """Return None unless `entry` is a step that a finding may cite, or a person's command."""
    event = entry.event
    if isinstance(event, e.Ran) or (isinstance(event, h.CallFinished) and is_citable(event.step)):
        view = build_event_view(event, entry.task)
        return EvidenceStep(entry.seq, entry.at, entry.task, view) if view else None
    return None
