"""A TaskSandbox whose files are a dictionary. It starts no process.

`commands` maps a command line to its CommandResult, or to a function of the sandbox that returns
one. Any other line is interpreted: the `_run_*` commands, `;`, `&&`, `||`, `>` and `>>`. There is
no expansion. Other commands exit 127, and other operators raise NotImplementedError.
"""

import asyncio
import errno
import os
import posixpath
import shlex
from itertools import count

from msgspec.structs import replace

from codriver.sandbox.files import HEAD_BYTES
from codriver.sandbox.protocol import (
    WORKSPACE,
    CommandResult,
    CommandUpdate,
    FileError,
    FileStatus,
    InnerStatus,
    TerminalInfo,
)
from codriver.sandbox.redaction import Redactor

SEPARATORS = (";", "&&", "||")
REDIRECTIONS = (">", ">>")


def build_file_error(action, path, code):
    error = FileError(f"cannot {action} {path}: {os.strerror(code)}")
    error.errno = code
    return error


class MemoryScan(dict):
    def list_changed_since(self, earlier):
        return sorted({path for path, _ in self.items() ^ earlier.items()})


class MemorySandbox:
    def __init__(self, files=None, commands=None):
        self.system, self.cwd = "Linux", WORKSPACE
        self.default_terminal = "main"
        self.redactor = Redactor()
        self.scope, self.blocked_targets = [], []
        self.commands, self.executed = dict(commands or {}), []
        self.files, self.directories = {}, {"/", "/root", "/tmp", WORKSPACE}
        self._versions, self._clock = {}, count()
        for path, data in (files or {}).items():
            self.store_file(path, data)

    async def run(self, command, timeout=None, *, on_output=None, on_input=None):
        shell = Interpreter(self, self.cwd)
        result = await self._execute(shell, command, timeout)
        self.cwd = shell.cwd
        if on_output and result.output:
            on_output(result.output)
        return replace(result, shell_lost=True) if shell.has_exited else result

    async def start_command(self, command, terminal, wait, timeout=None, *, on_output=None, **_):
        """Always runs `command` to its end, in the one shell."""
        result = await self.run(command, timeout, on_output=on_output)
        return CommandUpdate(
            command_id="", command=command, terminal=terminal, output=result.output, result=result
        )

    def list_terminals(self):
        return [TerminalInfo("main", None, False)]

    async def exec(self, command, timeout=None):
        return await self._execute(Interpreter(self, WORKSPACE), command, timeout)

    async def set_secrets(self, values):
        self.redactor = Redactor(values)

    async def resolve_path(self, path):
        return self.get_absolute_path(path)

    async def read_bytes(self, path, offset=0, limit=None):
        return self.load_file(path)[offset:][:limit]

    async def write_file(self, path, data):
        self.store_file(path, data)

    async def stat_files(self, names, start, below=""):
        existing, statuses = sorted({*self.files, *self.directories}), {}
        root = self.get_absolute_path(below or start, start)
        for name in names:
            paths = [self.get_absolute_path(name, start), self.get_absolute_path(name)]
            paths += [p for p in existing if p.startswith(f"{root}/") and p.endswith(f"/{name}")]
            if path := next((path for path in paths if path in existing), None):
                statuses[name] = self._stat_file(path)
        return statuses

    async def scan_files(self):
        return MemoryScan(
            dict.fromkeys(self.directories) | {path: self._versions[path] for path in self.files}
        )

    async def collect_blocked_targets(self):
        targets, self.blocked_targets = self.blocked_targets, []
        return targets

    def get_absolute_path(self, path, cwd=None):
        if not path or "\0" in path:
            raise FileError(f"cannot use {path!r}: a path has 1 to 4095 characters, and no NUL")
        if path == "~" or path.startswith("~/"):
            path = f"/root{path[1:]}"
        return posixpath.normpath(posixpath.join(cwd or self.cwd, path))

    def load_file(self, path):
        path = self.get_absolute_path(path)
        if path not in self.files:
            code = errno.EISDIR if path in self.directories else errno.ENOENT
            raise build_file_error("read", path, code)
        return self.files[path]

    def store_file(self, path, data):
        path = self.get_absolute_path(path)
        if path in self.directories:
            raise build_file_error("write", path, errno.EISDIR)
        self.create_directory(posixpath.dirname(path))
        self.files[path] = data.encode() if isinstance(data, str) else data
        self._versions[path] = next(self._clock)

    def create_directory(self, path):
        if path in self.files:
            raise build_file_error("write", path, errno.ENOTDIR)
        if path not in self.directories:
            self.create_directory(posixpath.dirname(path))
            self.directories.add(path)

    def _stat_file(self, path):
        head = self.files.get(path, b"")[:HEAD_BYTES].decode(errors="replace")
        for child in sorted({*self.files, *self.directories} - {path}):
            if posixpath.dirname(child) == path:
                head += posixpath.basename(child) + "/" * (child in self.directories) + "\n"
        return FileStatus(
            path=path,
            is_directory=path in self.directories,
            size=len(self.files.get(path, b"")),
            executable=path in self.directories,
            modified=str(self._versions.get(path)),
            head=self.redactor.redact_text(head),
        )

    async def _execute(self, shell, command, timeout):
        self.executed.append(command)
        if command in self.commands:
            result = self.commands[command]
            result = result(self) if callable(result) else result
        else:
            result = await shell.execute_line(command, timeout)
        return replace(result, output=self.redactor.redact_text(result.output))


class Interpreter:
    """Each `_run_*` method returns an exit code and the command's output."""

    def __init__(self, sandbox, cwd):
        self.sandbox, self.cwd, self.has_exited = sandbox, cwd, False

    async def execute_line(self, line, timeout):
        output, statuses = "", [InnerStatus("", 0)]
        try:
            async with asyncio.timeout(timeout):
                for separator, words in split_commands(line):
                    skipped_separator = "&&" if statuses[-1].exit_code else "||"
                    if separator != skipped_separator and not self.has_exited:
                        exit_code, text = await self._execute_command(*words)
                        output += text
                        statuses.append(InnerStatus(" ".join(words), exit_code))
        except TimeoutError:
            return CommandResult(exit_code=None, output=output, timed_out=True)
        inner = tuple(status for status in statuses[:-1] if status.exit_code)
        return CommandResult(exit_code=statuses[-1].exit_code, output=output, inner=inner)

    async def _execute_command(self, name, *arguments):
        if not (handler := getattr(self, f"_run_{name}", None)):
            return 127, f"bash: {name}: command not found\n"
        try:
            if len(arguments) < 2 or arguments[-2] not in REDIRECTIONS:
                return await handler(*arguments)
            exit_code, text = await handler(*arguments[:-2])
            (path,) = self._resolve_operands(arguments[-1:])
            previous = self.sandbox.files.get(path, b"") if arguments[-2] == ">>" else b""
            self.sandbox.store_file(path, previous + text.encode())
            return exit_code, ""
        except FileError as error:
            return 1, f"{name}: {error}\n"

    def _resolve_operands(self, arguments):
        operands = (word for word in arguments if not word.startswith("-"))
        return [self.sandbox.get_absolute_path(word, self.cwd) for word in operands]

    async def _run_true(self):
        return 0, ""

    async def _run_false(self):
        return 1, ""

    async def _run_exit(self, exit_code="0"):
        self.has_exited = True
        return int(exit_code), ""

    async def _run_sleep(self, seconds):
        await asyncio.sleep(float(seconds))
        return 0, ""

    async def _run_echo(self, *words):
        return 0, " ".join(words) + "\n"

    async def _run_pwd(self):
        return 0, f"{self.cwd}\n"

    async def _run_cd(self, name):
        (path,) = self._resolve_operands([name])
        if path not in self.sandbox.directories:
            raise build_file_error("enter", path, errno.ENOENT)
        self.cwd = path
        return 0, ""

    async def _run_cat(self, *names):
        contents = map(self.sandbox.load_file, self._resolve_operands(names))
        return 0, b"".join(contents).decode(errors="replace")

    async def _run_mkdir(self, *arguments):
        for path in self._resolve_operands(arguments):
            self.sandbox.create_directory(path)
        return 0, ""

    async def _run_touch(self, *names):
        for path in self._resolve_operands(names):
            self.sandbox.store_file(path, self.sandbox.files.get(path, b""))
        return 0, ""

    async def _run_rm(self, *names):
        for path in self._resolve_operands(names):
            self.sandbox.load_file(path)
            del self.sandbox.files[path]
        return 0, ""


def split_commands(line):
    """Returns each simple command's words, with the separator that precedes them."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [(";", [])]
    for token in lexer:
        if token in SEPARATORS:
            commands.append((token, []))
        elif token and token not in REDIRECTIONS and not token.strip(lexer.punctuation_chars):
            raise NotImplementedError(f"{token!r} in {line!r}; add the line to `commands`")
        else:
            commands[-1][1].append(token)
    if "\n" in line.strip():
        raise NotImplementedError(f"{line!r} has several lines; add it to `commands`")
    return [(separator, words) for separator, words in commands if words]
