"""Adds, edits, decides and lists a room's findings."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from codriver.bridge.harness import findings
from codriver.bridge.harness.findings import Finding
from codriver.bridge.room import events as e
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.redaction import redact_value
from codriver.bridge.views.finding_list import EvidenceStep, FindingRecord, build_evidence_step

Decision = Literal["accepted", "dismissed"]


class FindingDraft(Struct, frozen=True):
    """A finding as a person submits it."""

    title: findings.Line
    severity: findings.Severity
    target: findings.Line
    evidence: Annotated[list[int], Meta(max_length=findings.MAX_EVIDENCE_COUNT)]
    description: findings.Paragraphs = ""
    remediation: findings.Paragraphs = ""


class Findings:
    def __init__(self, event_log: EventLog) -> None:
        self._event_log, self._state = event_log, event_log.state

    def add_finding(self, by: e.Member, draft: FindingDraft) -> int:
        self._event_log.record_event(e.FindingAdded(by, self._validate_draft(draft)))
        return len(self._state.findings.records)

    def edit_finding(self, by: e.Member, number: int, revision: int, draft: FindingDraft) -> None:
        self._get_record(number, revision)
        self._event_log.record_event(e.FindingEdited(by, number, self._validate_draft(draft)))

    def decide_finding(
        self, by: e.Member, number: int, status: Decision, revision: int | None
    ) -> None:
        if self._get_record(number, revision).status == status:
            raise RefusedError(f"Finding {number} is {status} already.")
        self._event_log.record_event(e.FindingDecided(by, number, status))

    def read_evidence(self, seq: int) -> EvidenceStep:
        entries = self._event_log.store.read_after(seq - 1, 1) if 0 < seq <= self._state.seq else ()
        for entry in entries:
            if step := build_evidence_step(redact_value(entry, self._event_log.redactor)):
                return step
        raise RefusedError(f"Entry {seq} of the log is not a step that ran.")

    def describe_findings(self) -> str:
        lines = []
        for record in self._state.findings.list_by_severity():
            finding = record.finding
            line = f"Finding {record.number} ({finding.severity}, {record.status}): "
            lines.append(line + " ".join(f"{finding.title} · {finding.target}".split()))
        return "\n".join(lines) or "There are no findings yet."

    def _get_record(self, number: int, revision: int | None) -> FindingRecord:
        if not (record := self._state.findings.records.get(number)):
            raise RefusedError(f"There is no finding {number}. /findings lists them.")
        if revision not in (None, record.revision):
            raise RefusedError(
                f"{record.edited_by or 'Someone'} has edited finding {number} meanwhile. "
                "Read it again first."
            )
        return record

    def _validate_draft(self, draft: FindingDraft) -> Finding:
        if not draft.evidence:
            raise RefusedError("A finding needs evidence: at least one step that shows it.")
        seqs = [self.read_evidence(seq).seq for seq in sorted(set(draft.evidence))]
        return msgspec.convert(msgspec.structs.asdict(draft) | {"evidence": seqs}, Finding)
