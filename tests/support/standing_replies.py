"""Replies to the verdict's own requests, for tests whose subject is not the verdict."""

import json
import re

from codriver.prompts import load_table

REVIEW_OPENING = load_table("review")["system"][:60]
BLOCKED_NUDGE_OPENING = load_table("review")["nudge_blocked"].splitlines()[0]


def make_review(*claims, closed_steps=(), reports_success=True, addresses_reviewer=False):
    """Each claim is (status, step, quote)."""
    return json.dumps(
        {
            "claims": [
                {"claim": "the result", "status": status, "step": step, "quote": quote}
                for status, step, quote in claims
            ],
            "closed_failures": [{"step": step, "why": "it is the answer"} for step in closed_steps],
            "reports_success": reports_success,
            "addresses_reviewer": addresses_reviewer,
        }
    )


def is_review_request(body):
    return REVIEW_OPENING in json.dumps(body)


def find_standing_reply(body):
    """Approves a report, but closes no failure. Repeats `BLOCKED:` when that is nudged."""
    if is_review_request(body):
        return make_review(("supported", None, "paths were created, changed or deleted"))
    messages = body.get("messages") or body.get("input") or []
    if len(messages) > 1 and BLOCKED_NUDGE_OPENING in json.dumps(messages[-1]):
        return json.loads('"' + re.search(r'BLOCKED(\\.|[^"\\])*"', json.dumps(messages[-2]))[0])
    return None
