"""The TaskSandbox protocol, on a container and in memory. `-k memory` needs no podman."""

import errno

import pytest

from codriver.sandbox.protocol import FileError, InnerStatus
from tests.support.memory_sandbox import MemorySandbox


@pytest.fixture(params=["memory", "container"])
def sandbox(request):
    is_in_memory = request.param == "memory"
    return MemorySandbox() if is_in_memory else request.getfixturevalue("clean_sandbox")


@pytest.mark.parametrize(
    ("command", "exit_code", "output"),
    [
        ("echo 'a  b' c", 0, "a  b c\n"),
        ("false && echo skipped", 1, ""),
        ("false || echo a; true || echo skipped", 0, "a\n"),
        ("echo a > f; echo b >> f; cat f", 0, "a\nb\n"),
        ("echo before; exit 3; echo after", 3, "before\n"),
    ],
)
async def test_exit_code_and_output(sandbox, command, exit_code, output):
    result = await sandbox.exec(command)
    assert (result.exit_code, result.output) == (exit_code, output)


async def test_run_streams_output_and_reports_inner_failures(sandbox):
    chunks = []
    result = await sandbox.run("false; echo done", on_output=chunks.append)
    assert (result.exit_code, result.output, "".join(chunks)) == (0, "done\n", "done\n")
    assert result.inner == (InnerStatus("false", 1),)
    assert (await sandbox.run("nonexistent-command")).exit_code == 127
    assert (await sandbox.run("exit 3")).shell_lost


async def test_timeout_keeps_partial_output_and_skips_the_rest(sandbox):
    result = await sandbox.run("echo partial; sleep 60; touch late", 1)
    assert (result.exit_code, result.timed_out, result.output) == (None, True, "partial\n")
    assert not await sandbox.stat_files(["late"], "/workspace")


async def test_run_keeps_its_directory_and_exec_ignores_it(sandbox):
    await sandbox.run("mkdir sub && cd sub")
    assert (await sandbox.exec("pwd; cd /tmp")).output == "/workspace\n"
    assert (await sandbox.run("pwd")).output == f"{sandbox.cwd}\n" == "/workspace/sub\n"
    assert await sandbox.resolve_path("../f") == "/workspace/f"
    assert await sandbox.resolve_path("~/f") == "/root/f"


async def test_commands_and_file_methods_share_files(sandbox):
    await sandbox.write_file("a/b", "é text\n")
    assert (await sandbox.run("cat a/b")).output == "é text\n"
    await sandbox.write_file("a/b", bytes(range(256)))
    assert await sandbox.read_bytes("/workspace/a/b", 250, 2) == b"\xfa\xfb"


@pytest.mark.parametrize("path", ["/tmp", "file/child", "", "a\0b"])
async def test_invalid_paths_raise_file_error(sandbox, path):
    await sandbox.write_file("file", "")
    with pytest.raises(FileError):
        await sandbox.read_bytes(path)
    with pytest.raises(FileError):
        await sandbox.write_file(path, "")


async def test_only_a_missing_file_has_errno_enoent(sandbox):
    for path, is_missing in (("missing", True), ("/tmp", False)):
        with pytest.raises(FileError, match=path) as raised:
            await sandbox.read_bytes(path)
        assert (raised.value.errno == errno.ENOENT) == is_missing


async def test_stat_files_searches_subdirectories(sandbox):
    await sandbox.write_file("a/b/report.txt", "text")
    statuses = await sandbox.stat_files(["report.txt", "a", "missing"], "/workspace")
    report, directory = statuses.pop("report.txt"), statuses.pop("a")
    assert (report.path, report.size, report.head) == ("/workspace/a/b/report.txt", 4, "text")
    assert directory.is_directory and directory.head == "b/\n" and not report.is_directory
    assert not statuses


async def test_scans_list_changed_paths(sandbox):
    await sandbox.run("touch modified removed unchanged")
    before = await sandbox.scan_files()
    await sandbox.run("echo x > modified; rm removed; touch added")
    changed = (await sandbox.scan_files()).list_changed_since(before)
    assert changed == ["/workspace/added", "/workspace/modified", "/workspace/removed"]


async def test_secrets_are_redacted_except_in_read_bytes(sandbox):
    await sandbox.write_file("f", "hunter2-hunter3")
    await sandbox.set_secrets({"KEY": "hunter2-hunter3"})
    try:
        assert (await sandbox.run("cat f")).output == "[secret KEY]"
        assert (await sandbox.stat_files(["f"], "/workspace"))["f"].head == "[secret KEY]"
        assert await sandbox.read_bytes("f") == b"hunter2-hunter3"
    finally:
        await sandbox.set_secrets({})


async def test_the_default_scope_is_empty(sandbox):
    assert sandbox.scope == await sandbox.collect_blocked_targets() == []
