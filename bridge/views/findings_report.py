"""The client's report as Markdown, HTML or JSON. It is built from the log alone."""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from msgspec import Struct

from codriver.bridge.harness.findings import Severity
from codriver.bridge.room.events import Entry, Member
from codriver.bridge.room.hash_chain import LogVerification
from codriver.bridge.views import audit_report
from codriver.bridge.views.audit_trail import AuditTrail, ScopePeriod
from codriver.bridge.views.finding_list import (
    SEVERITIES,
    EvidenceStep,
    FindingList,
    FindingRecord,
    build_evidence_step,
)
from codriver.bridge.views.host_table import HostTable

JSON_FORMAT = 1


class ReportScope(Struct, frozen=True):
    since: datetime
    set_by: str
    targets: list[str]
    exclusions: list[str]


class ReportEvidence(Struct, frozen=True, kw_only=True):
    seq: int
    at: datetime
    task: int | None
    actor: str
    command: str
    status: str
    output: str


class ReportFinding(Struct, frozen=True, kw_only=True):
    number: int
    title: str
    severity: Severity
    target: str
    description: str
    remediation: str
    reported_by: str
    reported_at: datetime
    edited_by: str | None
    accepted_by: str | None
    evidence: list[ReportEvidence]


class FindingsReport(Struct, frozen=True, kw_only=True):
    format: int = JSON_FORMAT
    room: str
    started_at: datetime | None
    ended_at: datetime | None
    scopes: list[ReportScope]
    severity_counts: dict[Severity, int]
    # Accepted findings only, most severe first.
    findings: list[ReportFinding]
    undecided_count: int
    host_table: HostTable
    integrity: LogVerification


def render_findings_report(
    entries: Iterable[Entry], format: audit_report.Format, room: str, verification: LogVerification
) -> str:
    report = _build_report(audit_report.select_verified(entries, verification), room, verification)
    if format == "json":
        return audit_report.encode_json(report)
    template = audit_report.create_environment().get_template(f"findings.{format}")
    return template.render(
        report=report, integrity=audit_report.describe_verification(verification)
    )


def _build_report(
    entries: Iterable[Entry], room: str, verification: LogVerification
) -> FindingsReport:
    finding_list = FindingList()
    steps: dict[int, EvidenceStep] = {}

    def fold_entries() -> Iterator[Entry]:
        for entry in entries:
            finding_list.apply_entry(entry)
            if step := build_evidence_step(entry):
                steps[entry.seq] = step
            yield entry

    trail, records = AuditTrail(fold_entries()), finding_list.list_by_severity()
    findings = [_build_finding(record, steps) for record in records if record.status == "accepted"]
    counts = Counter(finding.severity for finding in findings)
    # Every log starts with an empty scope, which says nothing if another one follows.
    scopes = trail.scopes[1:] or trail.scopes
    return FindingsReport(
        room=room,
        started_at=None if trail.first_at is None else _convert_time(trail.first_at),
        ended_at=None if trail.first_at is None else _convert_time(trail.last_at),
        scopes=[_build_scope(period) for period in scopes],
        severity_counts={severity: counts[severity] for severity in SEVERITIES},
        findings=findings,
        undecided_count=sum(record.status == "proposed" for record in records),
        host_table=finding_list.hosts,
        integrity=verification,
    )


def _build_scope(period: ScopePeriod) -> ReportScope:
    targets = [target for target in period.targets if not target.startswith("!")]
    exclusions = [target[1:] for target in period.targets if target.startswith("!")]
    return ReportScope(_convert_time(period.at), period.by, targets, exclusions)


def _build_finding(record: FindingRecord, steps: dict[int, EvidenceStep]) -> ReportFinding:
    finding = record.finding
    return ReportFinding(
        number=record.number,
        title=finding.title,
        severity=finding.severity,
        target=finding.target,
        description=finding.description,
        remediation=finding.remediation,
        reported_by=record.reported_by,
        reported_at=_convert_time(record.reported_at),
        edited_by=record.edited_by,
        accepted_by=record.decided_by,
        evidence=[_build_evidence(steps[seq]) for seq in finding.evidence if seq in steps],
    )


def _build_evidence(step: EvidenceStep) -> ReportEvidence:
    view = step.view
    return ReportEvidence(
        seq=step.seq,
        at=_convert_time(step.at),
        task=step.task,
        actor=view.actor.name if isinstance(view.actor, Member) else view.actor,
        command=view.body
        if view.body_format == "command"
        else f"{view.subject}\n{view.body}".strip(),
        status=view.status,
        output=view.output,
    )


def _convert_time(at: float) -> datetime:
    return datetime.fromtimestamp(int(at), UTC)
