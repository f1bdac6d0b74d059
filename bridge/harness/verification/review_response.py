"""Parses a reviewer's response, and checks its quotes against the evidence."""

import re
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from codriver.bridge.harness.result import ClaimStatus, ClosedFailure
from codriver.bridge.harness.verification.review_request import DATA_PREFIX, Block
from codriver.bridge.models.protocol import ModelResponse
from codriver.sandbox.redaction import Redactor

MAX_CLAIM_COUNT = 30


class InvalidReview(Exception):
    """The message is sent to the reviewer, and shown to people."""


class ReviewedClaim(Struct, frozen=True):
    claim: str
    status: ClaimStatus
    step: int | None = None
    quote: str | None = None
    note: str | None = None


class ReviewResponse(Struct, frozen=True):
    claims: list[ReviewedClaim]
    reports_success: bool
    addresses_reviewer: bool
    closed_failures: list[ClosedFailure] = []


class ProbeRequest(Struct, frozen=True):
    probes: list[str]


def parse_response(response: ModelResponse) -> ReviewResponse | ProbeRequest:
    """Accepts one JSON object, alone or in a code fence, and never one that prose only quotes."""
    if response.is_truncated:
        raise InvalidReview("the response was truncated")
    text = response.text.strip()
    if len(fenced := re.findall(r"(?ms)^```(?:json)?[ \t]*\n(.*?)^```", text)) == 1:
        text = fenced[0]
    try:
        values = msgspec.json.decode(text, type=dict[str, object])
        if values.get("probes") and not values.get("claims"):
            return msgspec.convert(values, ProbeRequest)
        return msgspec.convert(values, ReviewResponse, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidReview(f"the response is not the requested JSON object ({error})") from None


def check_citations(
    review: ReviewResponse, sources: Mapping[int | None, Sequence[Block]], redactor: Redactor
) -> None:
    """Raises InvalidReview unless every quote is in its source. None keys the final state."""
    if len(review.claims) > MAX_CLAIM_COUNT:
        raise InvalidReview(f"it has over {MAX_CLAIM_COUNT} claims")
    if review.reports_success and not review.claims:
        raise InvalidReview("it has no claim")
    for index, claim in enumerate(review.claims, 1):
        blocks = sources.get(claim.step or None, ())
        text = redactor.redact_text("\n".join(f"{it.heading}\n{it.data}" for it in blocks))
        is_cited = claim.quote or claim.status != "unconfirmed"
        if is_cited and not contains_quote(text, claim.quote or ""):
            source = f"step {claim.step}" if claim.step else "the final state"
            raise InvalidReview(f"the quote of claim {index} is not in {source}")
    for failure in review.closed_failures:
        if failure.step not in sources or not failure.why.strip():
            raise InvalidReview(
                f"closed failure {failure.step} needs an existing step and a reason"
            )


def contains_quote(text: str, quote: str) -> bool:
    """Whitespace may differ. A part of a number is not a quote."""
    words = " ".join(line.removeprefix(DATA_PREFIX) for line in quote.splitlines()).split()
    normalized = " ".join(words)
    start = r"(?<!\d)" * normalized[:1].isdigit()
    end = r"(?!\d)" * normalized[-1:].isdigit()
    return bool(words and re.search(start + re.escape(normalized) + end, " ".join(text.split())))
