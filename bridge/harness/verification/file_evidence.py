"""Records files before a call changes them, and describes files as they are now."""

import asyncio
import difflib
import errno
import posixpath
import re
import shlex

from codriver.bridge.harness.shell_syntax import parse_commands
from codriver.bridge.harness.state import TaskState
from codriver.bridge.harness.tools.path_policy import find_protected_directory
from codriver.bridge.models.protocol import ToolCall
from codriver.sandbox.protocol import FileError, TaskSandbox

MAX_TEXT_BYTES = 64 << 10
MAX_PATHS_PER_CALL = 24
MAX_PATTERNS_PER_CALL = 2
MAX_ORIGINAL_COUNT = 200
MAX_ORIGINAL_LENGTH = 512 << 10
MAX_SCANNED_LENGTH = 20_000
GLOB_TIMEOUT_SECONDS = 2
MAGIC_BYTES = 16
WORD = re.compile(r"[\w./~@+-]+")


async def record_original_texts(state: TaskState, sandbox: TaskSandbox, call: ToolCall) -> None:
    """Stores the text of the files that `call` names, before it runs."""
    if not (candidates := await _find_named_paths(sandbox, call)):
        return
    originals, changed_paths = dict(state.verification.original_texts), set(state.changed_paths)
    paths = [path for path in candidates if path not in changed_paths][:MAX_PATHS_PER_CALL]

    async def record_text(path: str) -> None:
        originals.pop(path, None)
        try:
            if (text := decode_whole_text(await read_head(sandbox, path))) is not None:
                originals[path] = text
        except FileError as error:
            if error.errno == errno.ENOENT:
                originals[path] = None

    await asyncio.gather(*map(record_text, paths))
    # Unchanged files are evicted first, and the oldest first within each group.
    length = sum(len(text or "") for text in originals.values())
    for path in sorted(originals, key=changed_paths.__contains__):
        if len(originals) > MAX_ORIGINAL_COUNT or length > MAX_ORIGINAL_LENGTH:
            length -= len(originals.pop(path) or "")
    state.verification.original_texts = originals


async def read_head(sandbox: TaskSandbox, path: str) -> bytes:
    """Returns the redacted start of a file: over MAX_TEXT_BYTES only if it is incomplete."""
    data = await sandbox.read_bytes(path, limit=2 * MAX_TEXT_BYTES)
    await _require_unprotected(sandbox, path)
    if len(data) == 2 * MAX_TEXT_BYTES:
        data = data[: sandbox.redactor.find_incomplete_match(data)]
        return sandbox.redactor.redact_bytes(data).ljust(MAX_TEXT_BYTES + 1)
    return sandbox.redactor.redact_bytes(data)


def decode_whole_text(data: bytes) -> str | None:
    """Returns None if `data`, from `read_head`, is binary or incomplete."""
    return None if len(data) > MAX_TEXT_BYTES or is_binary(data) else data.decode(errors="replace")


def is_binary(data: bytes) -> bool:
    sample = data[:2000]
    return b"\0" in sample or sample.decode(errors="replace").count("\ufffd") > len(sample) // 10


async def describe_file(
    sandbox: TaskSandbox, path: str, originals: dict[str, str | None]
) -> tuple[str, str]:
    """Returns a description by the harness, and the file's diff or content."""
    try:
        data = await read_head(sandbox, path)
    except FileError as error:
        return await _describe_unreadable(sandbox, path, error)
    if is_binary(data):
        return "binary; its first bytes", repr(data[:MAGIC_BYTES])
    if (text := decode_whole_text(data)) is None:
        return "a long text; its start", data[:MAX_TEXT_BYTES].decode(errors="replace")
    if (original := originals.get(path)) is None:
        age = "new " if path in originals else ""
        return (f"{age}text; its content" if text else f"{age}empty file"), text
    if (original := sandbox.redactor.redact_text(original)) == text:
        return "its content is identical to that before the task", text
    diff = difflib.unified_diff(original.split("\n"), text.split("\n"), lineterm="", n=2)
    return "modified; the diff from before the task", "\n".join(list(diff)[2:])


async def _describe_unreadable(
    sandbox: TaskSandbox, path: str, error: FileError
) -> tuple[str, str]:
    if error.errno == errno.ENOENT:
        return "does not exist", ""
    try:
        await _require_unprotected(sandbox, path)
    except FileError as refusal:
        return "not shown", str(refusal)
    status = (await sandbox.stat_files([path], sandbox.cwd)).get(path)
    if status and status.is_directory:
        return ("a directory; its entries" if status.head else "an empty directory"), status.head
    return "not shown", str(error)


async def _require_unprotected(sandbox: TaskSandbox, path: str) -> None:
    if await find_protected_directory(sandbox, await sandbox.resolve_path(path)):
        raise FileError(f"{path} is in a protected directory")


async def _find_named_paths(sandbox: TaskSandbox, call: ToolCall) -> list[str]:
    """Returns the operands of the call, then the words in its arguments that resemble paths."""
    commands = parse_commands(str(call.arguments.get("command", "")))
    mutating = [command for command in commands if not command.is_read_only]
    if commands and not mutating:
        return []
    directories = [sandbox.cwd]
    for command in commands:
        if command.program == "cd" and command.operands:
            directories.append(posixpath.join(directories[-1], command.operands[0]))
    names = [name for command in mutating for name in (*command.writes, *command.operands)]
    names.append(str(call.arguments.get("path", "")))
    text = "\n".join(map(str, call.arguments.values()))[:MAX_SCANNED_LENGTH]
    names += [word for word in WORD.findall(text) if "." in word or "/" in word]
    if any(name.startswith("~/") for name in names):
        home = await sandbox.resolve_path("~")
        names = [home + name[1:] if name.startswith("~/") else name for name in names]
    paths = dict.fromkeys(
        posixpath.normpath(posixpath.join(directory, name))
        for name in names
        if name.isprintable() and 0 < len(name) < 256
        for directory in reversed(directories)
    )
    patterns = [path for path in paths if re.fullmatch(r"[\w./*-]+", path) and "*" in path]
    matches: list[str] = []
    for pattern in patterns[:MAX_PATTERNS_PER_CALL]:
        result = await sandbox.exec(f"compgen -G {shlex.quote(pattern)}", GLOB_TIMEOUT_SECONDS)
        matches += result.output.splitlines() if result.exit_code == 0 else []
    # Reading a pseudo-file can consume its data.
    pseudo_directories = ("/proc/", "/sys/", "/dev/")
    return [
        path
        for path in dict.fromkeys([*matches, *paths])
        if not path.startswith(pseudo_directories)
    ]
