"""Parses the reports on a shell's status socket, which carries no command output. No I/O.

A report is a kind and its text, between NUL bytes. The sentinel is the report that ends a
command: `end NONCE STATUS DIRECTORY`. hooks.bash writes the others.
"""

from __future__ import annotations

import re
from typing import NamedTuple

MAX_REPORT_BYTES = 1 << 16
MAX_FAILURES = 50

_STEP = re.compile(r"(\d+) (\d+) (\d+) (\d+) (\d+) (\d+);([^;]*);(.*)", re.DOTALL)
_TRAP = re.compile(r"-- ('.*?') (?:SIG)?(DEBUG|RETURN|INT)\n", re.DOTALL)
# These trigger the DEBUG trap, but set no status.
_COMPOUND_HEADER = re.compile(r"(for|case|select) |\(\(")
_READ = re.compile(r"(IFS=\S* )?read ")
_SUBSTITUTION = re.compile(r"[$<>]\(|`")


class ReportDecoder:
    def __init__(self) -> None:
        self._buffer = b""

    def feed(self, received: bytes) -> list[tuple[str, str]]:
        """Returns the kind and text of each complete report."""
        *reports, remainder = (self._buffer + received).split(b"\0")
        self._buffer = remainder[:MAX_REPORT_BYTES]
        texts = (report[:MAX_REPORT_BYTES].decode(errors="surrogateescape") for report in reports)
        return [text.partition(" ")[::2] for text in texts if text]


def build_sentinel_request(nonce: str) -> str:
    """The bash input that reports the current traps, and then the sentinel.

    It exits a shell that can run no further command: a restricted one, or one without 250 to 252.
    """
    return (
        "__codriver_status=$?\n"
        " [[ $- != *r* && -e /dev/fd/250 && -e /dev/fd/251 && -e /dev/fd/252 ]] ||"
        ' \\builtin exit "$__codriver_status"\n'
        r"\builtin trap -p DEBUG RETURN INT >&0;"
        rf""" \builtin printf '\0end {nonce} %s %s\0' "$__codriver_status" "${{PWD-}}" >&0"""
        "\n"
    )


def parse_traps(text: str) -> dict[str, str]:
    """Each trap's code by signal name, quoted for bash."""
    return {name: code for code, name in _TRAP.findall(text)}


def parse_sentinel(text: str, nonce: str) -> tuple[int, str] | None:
    """The exit code and directory of an `end` report, or None if it lacks `nonce`."""
    match = re.fullmatch(rf"{nonce} ([0-9]{{1,3}}) (.*)", text, re.DOTALL)
    return (int(match[1]), match[2]) if match else None


class Step(NamedTuple):
    """bash is about to run `command`; `statuses` are those of the previous pipeline."""

    command_id: int
    # The process of the previous step. It differs from `pid` at the start of a subshell.
    previous_pid: int
    pid: int
    sequence: int
    depth: int
    last_job: int
    statuses: tuple[int, ...]
    command: str


def parse_step(text: str) -> Step | None:
    if not (match := _STEP.fullmatch(text)):
        return None
    statuses = tuple(map(int, re.findall(r"\d+", match[7])))
    return Step._make((*map(int, match.groups()[:6]), statuses, match[8]))


def find_failures(steps: list[Step], command_path: str) -> list[tuple[str, int]]:
    """Each distinct command from the file `command_path` with a non-zero status, in order."""
    # The agent's own steps have depth 0: the one that sources the file, and the one after it.
    outer = [index for index, step in enumerate(steps) if not step.depth]
    first = next((index for index in outer if command_path in steps[index].command), len(steps))
    last = next((index for index in outer if index > first), len(steps))
    by_pid: dict[int, list[Step]] = {}
    for step in steps[first : last + 1]:
        by_pid.setdefault(step.pid, []).append(step)
    subshells: dict[tuple[int, int], list[Step]] = {}
    for _, own in sorted(by_pid.items()):
        # To its parent a subshell is one command, with the status of the last command inside.
        # The `read` that ends a loop does not set the loop's status.
        final = next((step for step in reversed(own) if not _READ.match(step.command)), own[-1])
        subshell = own[0]._replace(command=final.command)
        subshells.setdefault((subshell.previous_pid, subshell.sequence), []).append(subshell)
    failures = []
    for own in by_pid.values():
        commands = _list_commands(own, subshells)
        # Backwards, because only the step after a pipeline gives the pipeline's length.
        end = len(commands) - 1
        while end > 0:
            statuses = commands[end].statuses
            for index in range(max(end - len(statuses), 0), end):
                step, status = commands[index], statuses[index - end]
                if status and command_path not in step.command:
                    failures.append((step.sequence, index, step.command, status))
            end -= len(statuses) or 1
    distinct = dict.fromkeys((command, status) for _, _, command, status in sorted(failures))
    return list(distinct)[:MAX_FAILURES]


def _list_commands(own: list[Step], subshells: dict[tuple[int, int], list[Step]]) -> list[Step]:
    """One process's steps and subshells in order, without those that set no status."""
    steps = []
    for step in own:
        steps.append(step)
        if not _SUBSTITUTION.search(step.command) or _COMPOUND_HEADER.match(step.command):
            forked = subshells.get((step.pid, step.sequence + 1), [])
            # A function in a pipeline is a step and a subshell, one level deeper.
            steps += [child for child in forked if child.depth <= max(step.depth, 1)]
    commands = []
    for index, step in enumerate(steps[:-1]):
        before, after = steps[max(index - 1, 0)], steps[index + 1]
        enters_function = step.depth > before.depth and step.command == before.command
        is_call_or_job = after.depth > step.depth or after.last_job != step.last_job
        is_silent = enters_function or is_call_or_job or _COMPOUND_HEADER.match(step.command)
        if not (is_silent and after.statuses == step.statuses):
            commands.append(step)
    return [*commands, steps[-1]]
