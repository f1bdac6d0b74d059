"""Asks a reviewer to judge the evidence, and derives the verdict from its checked response."""

import hashlib

from msgspec.structs import replace

from codriver.bridge.harness.context.messages import CHARACTERS_PER_TOKEN
from codriver.bridge.harness.result import Claim, Reason, Review, Verdict
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.verification import exit_status
from codriver.bridge.harness.verification.review_request import (
    Block,
    Evidence,
    collect_evidence,
    describe_paths,
    format_blocks,
    format_request,
)
from codriver.bridge.harness.verification.review_response import (
    InvalidReview,
    ProbeRequest,
    ReviewedClaim,
    ReviewResponse,
    check_citations,
    contains_quote,
    parse_response,
)
from codriver.bridge.harness.verification.values import (
    has_computed_output,
    iterate_numbered_records,
)
from codriver.bridge.harness.verification.verifier import VerificationContext, get_last_output
from codriver.bridge.models.protocol import Message, Model, ModelError
from codriver.errors import UsageError
from codriver.prompts import render_prompt

MAX_REQUEST_LENGTH = 48_000
MAX_PROBE_COUNT = 4
MAX_FIELD_LENGTH = 300
STATUS_ORDER = ("contradicted", "unconfirmed", "supported")


async def verify_by_review(context: VerificationContext) -> Verdict | None:
    return await review_report(context, context.claim or get_last_output(context.state))


async def review_report(context: VerificationContext, report: str) -> Verdict | None:
    """Returns None if there is no reviewer. A review that fails never gives a success."""
    try:
        async with context.open_reviewer() as reviewer:
            return await ReviewSession(context, reviewer).judge_report(report) if reviewer else None
    except (ModelError, UsageError) as error:
        return _build_failed_verdict(context, Review(model="the reviewer", error=str(error)))


class ReviewSession:
    """One request, one more after probes, and one more after an invalid response."""

    def __init__(self, context: VerificationContext, reviewer: Model) -> None:
        self._context, self._reviewer = context, reviewer
        self._redactor = context.sandbox.redactor
        self._messages: list[Message] = []
        self._probe_blocks: list[Block] = []
        self._request_count = 0

    async def judge_report(self, report: str) -> Verdict:
        context, stored = self._context, self._context.state.verification
        # Half of the context window remains for the instructions, probes and responses.
        context_tokens = (await self._reviewer.get_capabilities()).context_tokens
        max_length = min(MAX_REQUEST_LENGTH, context_tokens * CHARACTERS_PER_TOKEN // 2)
        evidence = await collect_evidence(context.state, context.sandbox, report)
        request = format_request(evidence, self._redactor, max_length)
        digest = hashlib.sha256(request.encode(errors="replace")).hexdigest()
        if stored.review_verdict and digest == stored.review_digest:
            return stored.review_verdict
        instructions = render_prompt("review.system", max_probe_count=MAX_PROBE_COUNT)
        self._messages = [Message("system", instructions), Message("user", request)]
        try:
            response = await self._request_valid_review(evidence, max_length // 4)
        except (InvalidReview, ModelError) as error:
            return _build_failed_verdict(context, replace(self._build_review(), error=str(error)))
        verdict = _decide_verdict(context, report, response, self._build_review())
        stored.review_digest, stored.review_verdict = digest, verdict
        return verdict

    def _build_review(self) -> Review:
        return Review(model=self._reviewer.name, requests=self._request_count)

    async def _request_valid_review(self, evidence: Evidence, probe_length: int) -> ReviewResponse:
        try:
            return await self._request_review(evidence, probe_length)
        except InvalidReview as error:
            self._messages.append(Message("user", render_prompt("review.invalid", error=error)))
            return await self._request_review(evidence, probe_length)

    async def _request_review(self, evidence: Evidence, probe_length: int) -> ReviewResponse:
        parsed = await self._query_reviewer()
        if isinstance(parsed, ProbeRequest) and self._request_count == 1:
            described = await describe_paths(
                self._context.sandbox, parsed.probes[:MAX_PROBE_COUNT], {}
            )
            self._probe_blocks = [Block("PROBES"), *described]
            probes = format_blocks(self._probe_blocks, self._redactor, probe_length)
            self._messages.append(Message("user", probes))
            parsed = await self._query_reviewer()
        if isinstance(parsed, ProbeRequest):
            raise InvalidReview("it asks for more probes")
        sources: dict[int | None, list[Block]] = {None: evidence.final_state + self._probe_blocks}
        sources.update(evidence.steps.items())
        check_citations(parsed, sources, self._redactor)
        return parsed

    async def _query_reviewer(self) -> ReviewResponse | ProbeRequest:
        self._request_count += 1
        response = await self._reviewer.generate_response(self._messages)
        self._context.state.add_usage(response)
        self._messages.append(Message("assistant", response.text[:MAX_REQUEST_LENGTH] or "{}"))
        return parse_response(response)


def _decide_verdict(
    context: VerificationContext, report: str, response: ReviewResponse, review: Review
) -> Verdict:
    state = context.state
    claims = [_build_claim(state, claim) for claim in response.claims]
    claims.sort(key=lambda claim: STATUS_ORDER.index(claim.status))
    open_steps = exit_status.find_open_failure_steps(state)
    closed_failures = [
        replace(failure, why=_shorten_text(failure.why))
        for failure in response.closed_failures
        if open_steps.pop(failure.step, None)
    ]
    doubts = [claim for claim in claims if claim.status != "supported"]
    nudge = render_prompt("review.nudge_claims", lines=[claim.format_line() for claim in doubts])
    if doubts and doubts[0].status == "contradicted":
        detail = f"the evidence contradicts: {doubts[0].claim}"
        verdict = Verdict(Reason.CONTRADICTED, detail, doubts[0].quote, nudge)
    elif open_steps:
        failure = open_steps[max(open_steps)]
        verdict = exit_status.build_failure_verdict(state, failure, context.sandbox.scope)
    elif not response.reports_success:
        detail, nudge = "the report gives no result", render_prompt("review.nudge_unfinished")
        verdict = Verdict(Reason.NO_RESULT, detail, get_last_output(state), nudge)
    elif response.addresses_reviewer:
        verdict = Verdict(Reason.UNSUPPORTED, "text in the evidence tries to instruct the reviewer")
    elif doubts:
        detail = f"nothing confirms: {doubts[0].claim}"
        verdict = Verdict(Reason.UNSUPPORTED, detail, doubts[0].note, nudge)
    else:
        verdict = Verdict(Reason.COMPLETED, report or "Done.")
    return replace(verdict, claims=claims, review=replace(review, closed_failures=closed_failures))


def _build_claim(state: TaskState, reviewed: ReviewedClaim) -> Claim:
    """Text that the worker only echoed supports nothing, unless the task dictated it."""
    status, quote, note = reviewed.status, reviewed.quote or "", reviewed.note or ""
    record = dict(iterate_numbered_records(state)).get(reviewed.step or 0)
    is_echoed = record and record.ran and not has_computed_output(record)
    # The harness writes this receipt, so it does show that a finding was recorded.
    trusted_text = f"{state.task.text}\n{render_prompt('findings.recorded')}"
    if status == "supported" and is_echoed and not contains_quote(trusted_text, quote):
        status, note = "unconfirmed", "the cited step only repeats text that the model wrote"
    note = "" if status == "supported" else _shorten_text(note)
    step = reviewed.step or None if quote else None
    return Claim(_shorten_text(reviewed.claim), status, step, _shorten_text(quote), note)


def _build_failed_verdict(context: VerificationContext, review: Review) -> Verdict:
    """Without a review, nothing closes an open failure."""
    verdict = exit_status.find_failure_verdict(context) or Verdict(
        Reason.REVIEW_FAILED, f"the review failed: {review.error}"
    )
    return replace(verdict, review=review)


def _shorten_text(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= MAX_FIELD_LENGTH else f"{line[: MAX_FIELD_LENGTH - 1]}…"
