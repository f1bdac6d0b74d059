"""Parses a scope file: one target per line, with headings, comments and bullets.

An unmarked target is allowed only if all text that could apply to it is understood.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from codriver.errors import UsageError
from codriver.sandbox.scope import comments
from codriver.sandbox.scope.foreign_formats import describe_export
from codriver.sandbox.scope.spelling import check_spelling
from codriver.sandbox.scope.targets import (
    CONFIRMATION_PREFIX,
    KEYWORDS,
    MAX_TARGET_LENGTH,
    Target,
    normalise_targets,
    parse_target,
)

MAX_FILE_BYTES = 4 << 20
# Bounds a quadratic search. Ignoring further exclusions can only reject a file.
MAX_COMPARED = 100
# A dash and a space start an item of a list; a dash alone marks an exclusion.
LIST_MARKERS = re.compile(r"""^(?:(?:[*•+-]|\d{1,4}[.)])\s+)?["'`]?|["'`]?[,;]*$""")
COMMENT_START = re.compile(r"(?:^|\s)(#|//|;)")
# A URL's path is ignored, so it must not hide further columns or a comment.
URL_WITH_COLUMNS = re.compile(r"""://.*(?:[,;|"]|#(?![/!]))""")
_SectionKind = Literal["allow", "exclude", "title", "unknown", "reopened"]


def read_scope_file(path: str | Path) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the scope file {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES >> 20} MB; is it a scope file?")
    if b"\0" in data:
        raise UsageError(f"the scope file {path} is not UTF-8 text; save it as UTF-8")
    # Targets are ASCII, so another encoding can garble only a comment.
    if not (scope := parse_scope(data.decode("utf-8-sig", "replace"), str(path))):
        raise UsageError(f"the scope file {path} has no targets; list one per line")
    return scope


def parse_scope(text: str, source: str) -> list[str]:
    """Targets under a heading such as `Out of scope:` are exclusions."""
    parser = _ScopeParser(source)
    try:
        for line_number, line in enumerate(text.splitlines(), 1):
            parser.read_line(line_number, line.strip("\ufeff"))
    except UsageError:
        if not parser.has_targets and (description := describe_export(text)):
            raise UsageError(f"{source} {description}") from None
        raise
    return parser.build_scope()


@dataclass
class _Section:
    """The lines from one heading or unrecognised comment to the next."""

    # "title" is under an unrecognised comment above the first target, "unknown" under a later one,
    # and "reopened" under `In scope:` after an exclusion heading.
    kind: _SectionKind
    line_number: int = 0
    # The targets with neither `+` nor `!`, by line number.
    unmarked: dict[int, Target] = field(default_factory=dict)


class _ScopeParser:
    def __init__(self, source: str) -> None:
        self._source = source
        self._sections = [_Section("allow")]
        self._targets: dict[int, Target] = {}
        self._comments: list[tuple[int, str, str]] = []
        self._has_exclusion_heading = False
        # Line numbers: the last unmarked allowed target, and a comment that may refer back to it.
        self._last_allowed = self._postscript = 0

    @property
    def has_targets(self) -> bool:
        return bool(self._targets)

    def read_line(self, line_number: int, line: str) -> None:
        text, marker, comment = [*COMMENT_START.split(line, maxsplit=1), "", ""][:3]
        text = text.strip()
        heading = text or COMMENT_START.split(comment.lstrip("#/; "))[0]
        if comments.is_heading(comments.EXCLUDE_PHRASES, heading):
            self._start_section("exclude", line_number)
            self._has_exclusion_heading = True
        elif comments.is_allow_heading(heading):
            self._start_section("reopened" if self._has_exclusion_heading else "allow", line_number)
            self._read_comment(line_number, comment if text else comment.replace(heading, "", 1))
        elif not text or comments.is_label_heading(text):
            self._read_comment(line_number, comment)
        elif self._read_target(line_number, text, comment):
            return
        if comment:
            self._comments.append((line_number, marker, comment))

    def build_scope(self) -> list[str]:
        scope = normalise_targets(map(str, self._targets.values()))
        excluded = [target for target in dict.fromkeys(self._targets.values()) if target.excluded]
        for section in self._sections:
            self._check_section(section, excluded)
        self._check_comments(excluded)
        if self._postscript:
            raise self._build_postscript_error()
        return scope

    def _start_section(self, kind: _SectionKind, line_number: int) -> None:
        if self._postscript == self._last_allowed + 1 and self._last_allowed:
            raise self._build_postscript_error()
        self._postscript = self._last_allowed = 0
        self._sections.append(_Section(kind, line_number))

    def _read_comment(self, line_number: int, comment: str) -> None:
        section = self._sections[-1]
        if section.kind == "exclude" or comments.is_label(comment):
            return
        is_title = not (self.has_targets or self._has_exclusion_heading)
        self._sections.append(_Section("title" if is_title else "unknown", line_number))
        if self._last_allowed:
            self._postscript = self._postscript or line_number

    def _read_target(self, line_number: int, text: str, comment: str) -> bool:
        """Returns whether the target has the `+` prefix, under which any comment is accepted."""
        entry = LIST_MARKERS.sub("", text[: MAX_TARGET_LENGTH * 2])
        is_confirmed = entry.startswith(CONFIRMATION_PREFIX)
        section = self._sections[-1]
        try:
            target = parse_target(entry)
            if target.host in KEYWORDS:
                raise UsageError(f"a file holds targets only; use --allow {target} for this")
            check_spelling([entry])
        except UsageError as error:
            hint = "Write one target per line, under `In scope:` or `Out of scope:`"
            raise UsageError(f"{self._source}, line {line_number}: {error}. {hint}") from None
        self._postscript = self._last_allowed = 0
        if URL_WITH_COLUMNS.search(entry) and not is_confirmed:
            raise self._build_error(line_number, target, "is followed by other columns or text")
        if is_confirmed and section.kind == "exclude" and not target.excluded:
            reason = f"has a + under the exclusion heading on line {section.line_number}"
            raise self._build_error(line_number, target, f"{reason}; end that with `In scope:`")
        if not (is_confirmed or target.excluded):
            if section.kind == "exclude":
                target = section.unmarked[line_number] = parse_target("!" + entry)
            elif comments.has_exclusion_clause(comment):
                target = parse_target("!" + entry)
            elif not comments.is_label(comment):
                reason = f"has the comment {comment.strip()[:60]!r}, which may restrict it"
                raise self._build_error(line_number, target, reason)
            elif target.is_name and not (target.ports or comments.has_domain(target)):
                reason = "may be a heading; the headings are `In scope:` and `Out of scope:`"
                raise self._build_error(line_number, target, reason)
            else:
                section.unmarked[line_number] = target
                self._last_allowed = line_number
        self._targets[line_number] = target
        return is_confirmed and not target.excluded

    def _check_section(self, section: _Section, excluded: list[Target]) -> None:
        """A target that has an exclusion within it shows that its section lists allowed targets."""
        if section.kind == "allow" or not section.unmarked:
            return
        line_number, target = next(iter(section.unmarked.items()))
        targets = section.unmarked.values()
        # `In scope:` ends an exclusion section only above a target that contains the file's first
        # one. The same lines without the heading are an error, so inserting it lifts no exclusion.
        first = next(iter(self._targets.values()))
        enclosing = [
            n for n, t in section.unmarked.items() if first.excluded and _is_superset(t, first)
        ]
        if section.kind == "exclude":
            if enclosing:
                reason = (
                    f"is excluded after {first.host}, which it contains; `In scope:` may be missing"
                )
                raise self._build_error(enclosing[0], section.unmarked[enclosing[0]], reason)
        elif section.kind == "reopened":
            if not enclosing:
                reason = "follows an exclusion heading; move the allowed targets above that heading"
                raise self._build_error(line_number, target, reason)
        elif section.kind == "unknown" or not any(
            _is_superset(outer, inner) for outer in targets for inner in excluded[:MAX_COMPARED]
        ):
            reason = (
                f"follows the comment on line {section.line_number}, which may exclude it; "
                "put `In scope:` or `Out of scope:` below that comment"
            )
            raise self._build_error(line_number, target, reason)

    def _check_comments(self, excluded: list[Target]) -> None:
        """A comment that names a target may be its only exclusion, as in `B1 ; B2`."""
        first_line = min(self._targets, default=0)
        allowed = [target for target in self._targets.values() if not target.excluded]
        allowed_hosts = {target.host for target in allowed}
        wildcards = [target for target in allowed if target.is_wildcard]
        excluded_hosts = {(target.host, target.ports) for target in excluded}
        ranges = [t for t in excluded if t.is_wildcard or (t.span and t.span[0] != t.span[1])]
        for line_number, marker, comment in self._comments:
            for target in comments.find_targets(comment):
                is_listed = target.host in allowed_hosts
                if (
                    (is_listed and line_number < first_line)
                    or excluded_hosts & {(target.host, ()), (target.host, target.ports)}
                    or any(other.contains_target(target) and not other.ports for other in ranges)
                ):
                    continue
                is_allowed = is_listed or any(other.contains_target(target) for other in wildcards)
                if target.span or is_allowed or (marker == ";" and line_number in self._targets):
                    reason = "is named in a comment; remove it there, and give it its own line"
                    raise self._build_error(line_number, target, reason)

    def _build_postscript_error(self) -> UsageError:
        reason = f"precedes the comment on line {self._postscript}, which may restrict it"
        return self._build_error(self._last_allowed, self._targets[self._last_allowed], reason)

    def _build_error(self, line_number: int, target: Target, reason: str) -> UsageError:
        text = target._replace(excluded=False)
        return UsageError(
            f"{self._source}, line {line_number}: {text} {reason}. "
            f"Write +{text} to allow it, or !{text} to exclude it"
        )


def _is_superset(outer: Target, inner: Target) -> bool:
    return outer.contains_target(inner) and (
        outer.host != inner.host or bool(inner.ports and not outer.ports)
    )
