"""The verdict of a task, and the result that callers receive."""

from enum import StrEnum, auto
from typing import Any, Literal

from msgspec import Struct

from codriver.bridge.harness.findings import Finding

MAX_SUMMARY_LENGTH = 399

Outcome = Literal["verified", "done", "unconfirmed", "stopped"]
NotRun = Literal["rejected", "refused", "skipped"]
ClaimStatus = Literal["supported", "contradicted", "unconfirmed"]


class Reason(StrEnum):
    """Why a task ended. The lowercase names are stored, and docs/verdicts.md lists each."""

    CHECKS_PASSED = auto()
    COMPLETED = auto()
    UNSUPPORTED = auto()
    REVIEW_FAILED = auto()
    LOW_CONFIDENCE = auto()
    EXTERNAL_AGENT = auto()
    CONTRADICTED = auto()
    NO_RESULT = auto()
    COMMAND_FAILED = auto()
    CHECK_FAILED = auto()
    INVENTED_FILE = auto()
    PROTECTED_FILE = auto()
    NO_TOOL = auto()
    STALLED = auto()
    BLOCKED = auto()
    NEEDS_INPUT = auto()
    BUDGET = auto()
    BREAKER = auto()
    PERSON = auto()
    APPROVAL_EXPIRED = auto()
    INTERRUPTED = auto()
    MODEL_ERROR = auto()
    SANDBOX_ERROR = auto()
    INTERNAL_ERROR = auto()


SERVICE_FAILURES = (Reason.MODEL_ERROR, Reason.SANDBOX_ERROR)
SUCCESSFUL_OUTCOMES = ("verified", "done")
OUTCOME_BY_REASON: dict[Reason, Outcome] = {
    Reason.CHECKS_PASSED: "verified",
    Reason.COMPLETED: "done",
    Reason.UNSUPPORTED: "unconfirmed",
    Reason.REVIEW_FAILED: "unconfirmed",
    Reason.LOW_CONFIDENCE: "unconfirmed",
    Reason.EXTERNAL_AGENT: "unconfirmed",
}


class Step(Struct, frozen=True):
    tool: str
    arguments: dict[str, Any]
    # None after a timeout or an interrupt, and for a call that did not run.
    exit_code: int | None
    output: str
    # Why the call did not run: a person rejected it, the harness refused it, or it was skipped
    # with the rest of its response. Such a call emits `CallFinished` only.
    not_run: NotRun | None = None
    # The file in the sandbox that holds the full output, if `output` was truncated.
    output_path: str | None = None
    # The command outlasted its call and still runs, so `exit_code` is None. Cleared when it ends.
    running: bool = False
    terminal: str = "main"


class Check(Struct, frozen=True):
    command: str
    exit_code: int | None
    output: str


class Claim(Struct, frozen=True):
    """A statement of the report or a requirement of the task. The texts are untrusted."""

    claim: str
    status: ClaimStatus
    # The 1-based index in `Result.steps` of the quote's source. None for the final state.
    step: int | None = None
    quote: str = ""
    # Why the claim is not supported.
    note: str = ""

    def format_line(self) -> str:
        source = f"step {self.step}" if self.step else "final state"
        citation = f" ({source}: {self.quote})" if self.quote else ""
        note = f" — {self.note}" if self.note else ""
        return " ".join(f"{self.status}: {self.claim}{citation}{note}".split())


class ClosedFailure(Struct, frozen=True):
    """A failed step that is an answer, or that later work superseded."""

    step: int
    why: str


class Review(Struct, frozen=True, kw_only=True):
    """The last review of a task."""

    model: str
    requests: int = 0
    closed_failures: list[ClosedFailure] = []
    # Why the review was discarded.
    error: str | None = None


class Verdict(Struct, frozen=True):
    reason: Reason
    # For a success, the summary. Otherwise the cause, written by the harness.
    detail: str
    # The output that supports the verdict.
    evidence: str = ""
    # The message for the model, if it may try again.
    nudge: str | None = None
    claims: list[Claim] = []
    review: Review | None = None

    @property
    def outcome(self) -> Outcome:
        return OUTCOME_BY_REASON.get(self.reason, "stopped")


class Result(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    reason: Reason
    summary: str
    # The cause of an outcome other than success, without the output that `summary` adds.
    detail: str = ""
    iterations_used: int = 0
    iteration_budget: int
    nudges: int = 0
    steps: list[Step] = []
    checks: list[Check] = []
    changed: list[str] = []
    seconds: float = 0
    tokens: int = 0
    # The part of `tokens` that was read from the provider's cache.
    cached_tokens: int = 0
    # The model's full final report. It is unconfirmed unless the task succeeded.
    answer: str = ""
    evidence: list[Claim] = []
    review: Review | None = None
    findings: list[Finding] = []
    # The sum over the responses that contained calls. Only the small-model profile sets it.
    log_probability: float | None = None

    @property
    def succeeded(self) -> bool:
        return self.outcome in SUCCESSFUL_OUTCOMES

    def format_review_status(self) -> str:
        if not self.review:
            return "not reviewed"
        if self.review.error:
            return f"the review by {self.review.model} failed"
        return f"reviewed by {self.review.model}"

    def format_explanation(self) -> list[str]:
        """Returns the reasons for the outcome, one for each line. The lines are not escaped."""
        closed_failures = self.review.closed_failures if self.review else []
        return [
            self.format_review_status(),
            *(claim.format_line() for claim in self.evidence),
            *(f"closed failure: step {it.step} — {it.why}" for it in closed_failures),
        ]


def build_result(verdict: Verdict, report: str = "", **fields: Any) -> Result:
    """`report` is the model's last report, and `fields` are the statistics of `Result`."""
    succeeded = verdict.outcome in SUCCESSFUL_OUTCOMES
    failure_text = f"[{verdict.outcome} — {verdict.detail.rstrip('.')}]\n{verdict.evidence}"
    full_text = summary = (verdict.detail if succeeded else failure_text).strip()
    # An error message contains its remediation, so it is never truncated.
    is_error = verdict.reason in (*SERVICE_FAILURES, Reason.INTERNAL_ERROR)
    if len(full_text) > MAX_SUMMARY_LENGTH and not is_error:
        half_length = MAX_SUMMARY_LENGTH // 2 - 2
        summary = f"{full_text[:half_length]} … {full_text[-half_length:]}"
    return Result(
        outcome=verdict.outcome,
        reason=verdict.reason,
        summary=summary,
        detail="" if succeeded else verdict.detail,
        answer=full_text if succeeded else report,
        evidence=verdict.claims,
        review=verdict.review,
        **fields,
    )


def build_stopped_result(reason: Reason, detail: str, **fields: Any) -> Result:
    """Returns the result of a task that ended without a runner."""
    return build_result(Verdict(reason, detail), **fields)
