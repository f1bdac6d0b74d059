"""Rejects host names that are probably typing errors. Applies to new input, not stored scopes."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from codriver.errors import UsageError
from codriver.sandbox.scope import dns
from codriver.sandbox.scope.targets import CONFIRMATION_PREFIX, KEYWORDS, Target, parse_target

# No top-level domain starts with a digit or has one letter, and few names have only numbers before.
MISTYPED_ADDRESS = re.compile(r".*\.\d[^.]*|\d+\.(.*\.)?[^.]|(\d+\.){2,}[^.]*|(\d+\.){3}\d+[a-z].*")


def check_spelling(entries: Sequence[str]) -> None:
    """Raises UsageError for a mistyped address or keyword, or a word between other targets."""
    for target in _select_unconfirmed_names(entries):
        if MISTYPED_ADDRESS.fullmatch(target.name):
            raise _build_error(target, "looks like a mistyped address")
        if "." in target.host or target.host == "localhost":
            continue
        if keywords := get_close_matches(target.host, KEYWORDS, n=1, cutoff=0.8):
            raise _build_error(target, f"looks like a typing error for {keywords[0]!r}")
        # A search domain can make any word resolve, and `A sauf B` would then allow B.
        if len(entries) > 1 and not (
            target.ports or target.excluded or re.search(r"\d", target.host)
        ):
            raise _build_error(
                target, "looks like a word; list targets only, and exclude with !TARGET"
            )


async def check_resolution(entries: Sequence[str]) -> None:
    """Raises UsageError for a host name that the host's resolver does not know."""
    targets = [target for target in _select_unconfirmed_names(entries) if not target.is_wildcard]
    answers = await asyncio.gather(*(dns.resolve_name(target.name) for target in targets))
    for target, addresses in zip(targets, answers, strict=True):
        if not addresses:
            raise _build_error(target, "does not resolve")


def _select_unconfirmed_names(entries: Sequence[str]) -> Iterator[Target]:
    for entry in entries:
        target = parse_target(entry)
        if target.is_name and not entry.strip().startswith(CONFIRMATION_PREFIX):
            yield target


def _build_error(target: Target, reason: str) -> UsageError:
    return UsageError(
        f"{target.name!r} {reason}. If the name is correct, write {CONFIRMATION_PREFIX}{target}"
    )
