"""A finding, as the model or a person reports it."""

from typing import Annotated, Literal, NewType

from msgspec import Meta, Struct

# Most severe first.
Severity = Literal["critical", "high", "medium", "low", "info"]
# A distinct type, because redaction skips a `str` field named `target` as an identifier.
Target = NewType("Target", str)

MAX_EVIDENCE_COUNT = 20
Line = Annotated[str, Meta(pattern=r"\S", max_length=300)]
Paragraphs = Annotated[str, Meta(max_length=10_000)]


class Finding(Struct, frozen=True):
    """Stored. It has no length constraints, as a redaction may lengthen its text."""

    title: str
    severity: Severity
    target: Target
    description: str
    remediation: str
    # From the model: 1-based indexes into its task's steps. From a person: seqs of the room's log.
    evidence: list[int]
