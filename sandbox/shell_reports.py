"""Extracts the command lines and exit codes of a bash that runs outside the agent.

Hooks in the shell write reports into its output stream, between NUL bytes and tagged with a random
token, so that text which a command prints is not mistaken for one.
"""

import os
import re
from collections.abc import Callable

from codriver.sandbox.protocol import TypedCommand

MAX_REPORT_BYTES = 1 << 20
NOT_IN_HISTORY = "(a command line that the shell's history omits)"
HISTORY_ENTRY = re.compile(r"^ *(\d+)\*? +\x1f", re.MULTILINE)

COMMON_HOOKS = r"""
exec 253>&2
unset BASH_ENV HISTFILE HISTCONTROL HISTIGNORE
HISTSIZE=1000 HISTTIMEFORMAT=
shopt -s cmdhist lithist
__codriver_report() {
    builtin printf '\0%s %s %s %s\0' TOKEN "$1" "$2" "${3-}" >&253
}
__codriver_history() {
    HISTTIMEFORMAT=$'\x1f' builtin history "$1"
}
__codriver_report pid $$
"""
INTERACTIVE_HOOKS = r"""
history -c
PS0='$({ __codriver_report start 0 "$(__codriver_history 1)"; } 2>/dev/null)'
PROMPT_COMMAND[99]='{ __codriver_report exit $?; } 2>/dev/null'
"""
# A script has no prompt, so the first command of each line reports. The last argument keeps $_.
SCRIPT_HOOKS = r"""
__codriver_seen=0
__codriver_step() {
    builtin local count=$((${HISTCMD:-0} - __codriver_seen))
    ((count > 0)) || builtin return 0
    __codriver_seen=$HISTCMD
    __codriver_report start "$1" "$(__codriver_history "$count")"
}
set -T -o history; trap '{ __codriver_step "$?" "${_-}"; } 2>/dev/null' DEBUG
"""


class ShellReportParser:
    def __init__(self, on_command: Callable[[TypedCommand], None], *, interactive: bool) -> None:
        self.shell_pid: int | None = None
        self._on_command, self._interactive = on_command, interactive
        self._token = os.urandom(12).hex()
        self._marker = f"\0{self._token} ".encode()
        self._pending = b""
        self._running_command: str | None = None
        self._history_number = 0

    def build_argv(self) -> list[str]:
        hooks = COMMON_HOOKS.replace("TOKEN", self._token)
        if self._interactive:
            script = f"[[ -f ~/.bashrc ]] && . ~/.bashrc\n{hooks}{INTERACTIVE_HOOKS}"
            return ["bash", "-c", 'exec bash --rcfile /dev/fd/254 254<<<"$1"', "bash", script]
        start = 'BASH_ENV=/dev/fd/254 exec bash 254<<<"$1"'
        return ["bash", "-c", start, "bash", hooks + SCRIPT_HOOKS]

    def feed(self, chunk: bytes) -> bytes:
        """Returns `chunk` without its reports. An incomplete report waits for the next chunk."""
        output, data = b"", self._pending + chunk
        while True:
            before, marker, rest = data.partition(self._marker)
            report, terminator, remainder = rest.partition(b"\0")
            if not terminator:
                break
            self._handle_report(report.decode(errors="replace"))
            output, data = output + before, remainder
        index = len(before) if marker else data.rfind(b"\0")
        if not marker and (index < 0 or not self._marker.startswith(data[index:])):
            index = len(data)
        self._pending = data[index : index + MAX_REPORT_BYTES]
        return output + data[:index]

    def finish(self, exit_code: int | None) -> bytes:
        """Ends the running command with the shell's `exit_code`, and returns any held output."""
        self._end_command(exit_code)
        return b"" if self._pending.startswith(self._marker) else self._pending

    def _handle_report(self, report: str) -> None:
        if self._interactive:
            report = report.replace("\r\n", "\n")
        if not (match := re.fullmatch(r"(\w+) (\d{1,9}) (.*)", report, re.DOTALL)):
            return
        kind, number = match[1], int(match[2])
        if kind == "pid":
            self.shell_pid = number
        elif kind == "exit":
            self._end_command(number)
        elif self._interactive:
            self._end_command(None)
            self._running_command = (self._parse_history(match[3]) or [NOT_IN_HISTORY])[-1]
        elif commands := self._parse_history(match[3]):
            # A function definition triggers no report, and hides the status before it.
            for command in commands[:-1]:
                self._end_command(None)
                self._running_command = command
            self._end_command(number)
            self._running_command = commands[-1]

    def _parse_history(self, listing: str) -> list[str]:
        """The entries not seen before. A script's subshells report their line a second time."""
        _, *fields = HISTORY_ENTRY.split(listing)
        commands = []
        for number, text in zip(map(int, fields[::2]), fields[1::2], strict=True):
            if number != self._history_number and (
                self._interactive or number > self._history_number
            ):
                self._history_number = number
                commands.append(text.strip())
        return [it for it in commands if not all(map(_is_comment, it.split("\n")))]

    def _end_command(self, exit_code: int | None) -> None:
        command, self._running_command = self._running_command, None
        if command is not None:
            self._on_command(TypedCommand(command, exit_code))


def _is_comment(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")
