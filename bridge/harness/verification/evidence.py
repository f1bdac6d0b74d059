"""Judges a report without a reviewer, by its form and by facts. No rule depends on a language."""

import mimetypes
import posixpath
import re
from contextlib import suppress

from codriver.bridge.harness.result import Reason, Verdict
from codriver.bridge.harness.state import TaskState, ToolCallRecord
from codriver.bridge.harness.tools.registry import get_commands
from codriver.bridge.harness.verification.completion import build_budget_verdict
from codriver.bridge.harness.verification.exit_status import has_masked_failure
from codriver.bridge.harness.verification.file_evidence import decode_whole_text, read_head
from codriver.bridge.harness.verification.review_request import MAX_DESCRIBED_PATHS
from codriver.bridge.harness.verification.values import (
    WRAPPED_VALUE,
    find_supported_claims,
    has_computed_output,
    iterate_numbered_records,
    leaves_process_running,
    trace_values,
)
from codriver.bridge.harness.verification.verifier import VerificationContext, get_last_output
from codriver.prompts import render_prompt
from codriver.sandbox.protocol import FileError

# A flag or a hash, which cannot be derived without a command.
OPAQUE_VALUE = re.compile(rf"{WRAPPED_VALUE.pattern}|(?=\d*[a-f])[\da-f]{{12,}}")
HTML_START = re.compile(rb"\s*<(!doctype html|html)", re.IGNORECASE)


async def verify_claim(context: VerificationContext) -> Verdict | None:
    """Fails closed: the report has to repeat a computed value, or name a changed file."""
    state, claim = context.state, context.claim
    if not (context.marker or state.has_turns_left):
        return build_budget_verdict(state)
    origins = trace_values(state, claim)
    if issue := _find_step_issue(state) or await _find_file_issue(context):
        return _build_verdict(state, Reason.UNSUPPORTED, issue)
    unseen = [origin for origin in origins if origin.source in ("worker", "report")]
    invented = [origin for origin in unseen if OPAQUE_VALUE.fullmatch(origin.value)]
    if not invented and find_supported_claims(state, claim, origins):
        return None
    echoed_steps = {
        step_number
        for step_number, record in iterate_numbered_records(state)
        if not has_computed_output(record)
    }
    for origin in invented or [it for it in unseen if it.step in (None, *echoed_steps)]:
        return _build_verdict(state, Reason.UNSUPPORTED, f"No output showed {origin.value}.")
    if context.marker and not (claim and _is_observation(state.executed_records[-1])):
        return None
    issue = "The report repeats no output and names no changed file."
    return _build_verdict(state, Reason.NO_RESULT, issue)


def _build_verdict(state: TaskState, reason: Reason, issue: str) -> Verdict:
    nudge = render_prompt("review.nudge_unsupported", issue=issue)
    return Verdict(reason, issue, get_last_output(state), nudge)


def _is_observation(record: ToolCallRecord) -> bool:
    """Whether the step looked for something, so that a report should say what it found."""
    if record.changed or not has_computed_output(record):
        return False
    commands = get_commands(record)
    is_search = any(command.is_read_only and command.program != "sleep" for command in commands)
    return bool(record.step.output.strip() or record.step.exit_code or is_search)


def _find_step_issue(state: TaskState) -> str | None:
    record = state.executed_records[-1]
    if has_masked_failure(record):
        return "A command hid its exit status, and nothing shows how it went."
    if leaves_process_running(record):
        return "The last command runs in the background, and nothing shows how it went."
    return None


async def _find_file_issue(context: VerificationContext) -> str | None:
    state = context.state
    edited_names = {
        posixpath.basename(name)
        for record in state.records
        for command in get_commands(record)
        if command.edits_in_place
        for name in command.operands
    }
    named_paths = [
        path for path in state.changed_paths if path in state.verification.original_texts
    ]
    unedited_paths, has_edit = [], False
    for path in named_paths[-MAX_DESCRIBED_PATHS:]:
        with suppress(FileError):
            data = await read_head(context.sandbox, path)
            media_type, compression = mimetypes.guess_type(path)
            is_markup = re.search("html|xml|^text/|php", media_type or "text/")
            if HTML_START.match(data) and (compression or not is_markup):
                return f"{path} contains HTML, which its name does not suggest."
            if posixpath.basename(path) in edited_names:
                if decode_whole_text(data) == state.verification.original_texts[path]:
                    unedited_paths.append(path)
                else:
                    has_edit = True
    if unedited_paths and not has_edit:
        return f"The edit left {unedited_paths[0]} as it was."
    return None
