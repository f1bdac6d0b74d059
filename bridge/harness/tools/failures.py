"""Decides which exit codes are failures, and which commands resolve a failure."""

import posixpath
import re
from collections.abc import Iterable, Sequence

from codriver.bridge.harness.shell_syntax import (
    LITERAL_OUTPUT_COMMANDS,
    METADATA_COMMANDS,
    PREDICATE_COMMANDS,
    READ_ONLY_COMMANDS,
    SimpleCommand,
    parse_commands,
)
from codriver.bridge.harness.state import Failure
from codriver.bridge.harness.tools.base import MalformedCall
from codriver.sandbox.protocol import CommandResult

SIGPIPE_EXIT_CODE = 141
ERROR_MESSAGE = re.compile(r"(?m)^[\w./-]+: .*([Ee]rror|[Cc]annot|No such|not found|denied)")


def find_failures(line: str, result: CommandResult) -> tuple[Failure, ...]:
    """Returns the failures in one command line, including those that its exit code hides."""
    commands = parse_commands(line)
    if result.exit_code is None or result.shell_lost:
        kind = "timed out" if result.timed_out else "lost the shell"
        kind = "waited for input" if result.wanted_input else kind
        return (_build_failure(line, commands, result.exit_code, kind),)
    failures = []
    statuses = [(inner.command, inner.exit_code) for inner in dict.fromkeys(result.inner)]
    failed_texts = {command.text for text, _ in statuses for command in parse_commands(text)}
    for text, code in statuses:
        candidates = parse_commands(text)
        # Text without a command is arithmetic or an assignment, which repeats another status.
        if candidates and not _is_negative_answer(candidates[:1], code):
            failure = _build_failure(text, candidates, code, f"exited {code}")
            # As in `python x.py || python3 x.py`.
            fallbacks = parse_commands(line.partition(text)[2].partition("||")[2])
            succeeded = [command for command in fallbacks if command.text not in failed_texts]
            if result.exit_code or not any(resolves_failure(c, failure) for c in succeeded):
                failures.append(failure)
    code = result.exit_code
    if code and code not in (status for _, status in statuses):
        # Without inner statuses, any command of an && list may be the one that failed.
        candidates = commands if "&&" in line or "$(" in line else commands[-1:]
        is_ambiguous = len(candidates) > 1 and has_error_message(result.output)
        if is_ambiguous or not _is_negative_answer(commands[-1:], code):
            failures.append(_build_failure(line, candidates, code, f"exited {code}"))
    return tuple(failures)


def build_tool_failure(tool: str, path: str, kind: str, exit_code: int | None = None) -> Failure:
    """Returns the failure of a tool other than the shell, or of a call that did not run."""
    return Failure(
        command=f"{tool} {path}".strip(),
        exit_code=exit_code,
        failure_kind=kind,
        programs=(tool,),
        paths=_get_basenames([path]),
        is_recoverable=True,
    )


def resolves_failure(command: SimpleCommand, failure: Failure) -> bool:
    """Whether a successful `command` closes `failure`."""
    program = command.program
    if {"--version", "--help"} & set(command.arguments):
        return False
    if {program, *_get_basenames([command.script or ""])} & set(failure.programs):
        return True
    paths = _get_basenames([*command.operands, *command.writes])
    is_same_path = not set(paths).isdisjoint(failure.paths)
    if failure.is_recoverable:
        is_malformed = failure.failure_kind == MalformedCall.failure_kind
        is_related = is_same_path or is_malformed or program not in READ_ONLY_COMMANDS
        return is_related and program not in LITERAL_OUTPUT_COMMANDS
    return is_same_path and not command.is_read_only and program not in METADATA_COMMANDS


def has_error_message(output: str) -> bool:
    return bool(ERROR_MESSAGE.search(output))


def _is_negative_answer(commands: Sequence[SimpleCommand], code: int) -> bool:
    return code == SIGPIPE_EXIT_CODE or any(
        (code == 1 and command.program in PREDICATE_COMMANDS)
        or (code == 1 and command.program in ("nc", "ncat") and re.search(r" -\w*z", command.text))
        or (code == 1 and command.text.startswith("kill -0"))
        or (code == 123 and command.program == "grep")
        for command in commands
    )


def _build_failure(
    text: str, commands: Sequence[SimpleCommand], code: int | None, kind: str
) -> Failure:
    mutating = [command for command in commands if not command.is_read_only]
    non_literal = [c for c in commands if c.program not in LITERAL_OUTPUT_COMMANDS]
    commands = mutating or non_literal or commands
    scripts = [command.script for command in commands if command.script]
    # Only running a failed script resolves it: editing it or running another does not.
    programs = _get_basenames(scripts) or tuple(command.program for command in commands)
    operands = [word for command in commands for word in (*command.operands, *command.writes)]
    return Failure(
        command=text,
        exit_code=code,
        failure_kind=kind,
        programs=programs,
        paths=() if scripts else _get_basenames(operands),
        # A line without a command is a syntax error.
        is_recoverable=not mutating and (code is not None or not commands),
    )


def _get_basenames(paths: Iterable[str]) -> tuple[str, ...]:
    names = (posixpath.basename(path.rstrip("/")) for path in paths)
    return tuple(name for name in names if name not in ("", ".", "..", "null"))
