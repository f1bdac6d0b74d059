import io
import os
import tarfile

import pexpect
import pytest

from codriver.errors import ServiceError, UsageError
from codriver.sandbox.copying import copy_in, copy_out
from codriver.sandbox.session import AsyncSandbox
from tests.support.process import COMMAND, build_environment, codriver


def read_tree(root):
    return {
        str(path.relative_to(root)): path.read_bytes() if path.is_file() else None
        for path in root.rglob("*")
    }


async def test_a_directory_round_trips(shared_sandbox, tmp_path):
    source, destination = tmp_path / "-kit", tmp_path / "back"
    (source / "empty").mkdir(parents=True)
    for name in ("a b", "new\nline", os.fsdecode(b"\xff"), "n" * 250):
        (source / name).write_bytes(os.urandom(300_000))
    (source / "a b").chmod(0o4755)
    assert await copy_in(shared_sandbox, source, "/workspace") == "/workspace/-kit"
    assert await copy_out(shared_sandbox, "-kit/", destination) == (destination, [])
    assert read_tree(destination) == read_tree(source)
    assert (destination / "a b").stat().st_mode & 0o7777 == 0o700


async def test_nothing_is_overwritten_either_way(shared_sandbox, tmp_path):
    (tmp_path / "note").write_text("host")
    await shared_sandbox.write_file("note", "sandbox")
    assert (await copy_out(shared_sandbox, "note", tmp_path)).path == tmp_path / "note.1"
    assert read_tree(tmp_path) == {"note": b"host", "note.1": b"sandbox"}
    await copy_in(shared_sandbox, tmp_path / "note", "")
    assert (await shared_sandbox.exec("cat note note.~1~")).output == "hostsandbox"
    assert await copy_in(shared_sandbox, tmp_path / "note", "new/") == "/workspace/new/note"
    assert await copy_in(shared_sandbox, tmp_path / "note", "/opt/a/b") == "/opt/a/b"


async def test_links_and_special_files_are_skipped(shared_sandbox, tmp_path):
    await shared_sandbox.exec(
        "mkdir loot; cd loot; echo x > file; ln file hard; ln -s /etc/passwd up; mkfifo $'\\e[2J'"
    )
    copied = await copy_out(shared_sandbox, "loot", tmp_path)
    assert read_tree(tmp_path) == {"loot": None, "loot/file": b"x\n", "loot/hard": b"x\n"}
    assert "left out 2" in str(copied) and "\x1b" not in str(copied)


async def test_errors_name_the_missing_path(shared_sandbox, tmp_path):
    with pytest.raises(UsageError, match="no file or directory /workspace/absent"):
        await copy_out(shared_sandbox, "absent", tmp_path)
    with pytest.raises(UsageError, match="no directory"):
        await copy_out(shared_sandbox, "/etc/passwd", tmp_path / "a/b")
    with pytest.raises(UsageError, match="absent"):
        await copy_in(shared_sandbox, tmp_path / "absent", "")
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize(
    "name", ["./../../escaped", "{directory}/escaped", "./link/escaped", "../x"]
)
async def test_a_malicious_archive_cannot_write_outside_the_target(shared_sandbox, tmp_path, name):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, kind in [(".", tarfile.DIRTYPE), ("./link", tarfile.SYMTYPE), (name, b"0")]:
            member = tarfile.TarInfo(path.format(directory=tmp_path))
            member.type, member.linkname = kind, str(tmp_path)
            archive.addfile(member)
    await shared_sandbox.write_file("/tmp/archive.tar", data.getvalue())
    await shared_sandbox.exec("cd /usr/local/bin; echo 'cat /tmp/archive.tar' > tar; chmod +x tar")
    try:
        with pytest.raises(ServiceError, match="nothing was written"):
            await copy_out(shared_sandbox, "/tmp", tmp_path)
    finally:
        await shared_sandbox.exec("rm /usr/local/bin/tar")
    assert read_tree(tmp_path) == {}


async def test_the_sandbox_commands(settings, tmp_path):
    def run_cli(*args, **options):
        return codriver("sandbox", *args, home=settings.home, cwd=tmp_path, **options)

    (tmp_path / "in.txt").write_text("from the host")
    async with AsyncSandbox(settings.build_sandbox_spec("lab")) as sandbox:
        assert run_cli("list").stdout.splitlines()[1].startswith("lab   in use")
        assert run_cli("cp", "in.txt", "lab:").stdout == "copied to lab:/workspace/in.txt\n"
        assert await sandbox.read_file("in.txt") == "from the host"
        assert run_cli("rm", "--yes", "lab").returncode == 2

    for args, expected in [
        (("rm", "lab"), "--yes"),
        (("shell", "other"), "existing: lab"),
        (("cp", "a", "b"), "NAME:PATH"),
    ]:
        result = run_cli(*args)
        assert result.returncode == 2 and expected in result.stderr
    assert run_cli("shell", "lab", input="mv in.txt out.txt; exit 7").returncode == 7
    assert run_cli("cp", "lab:out.txt", ".").returncode == 0
    assert (tmp_path / "out.txt").read_text() == "from the host"

    for answer, outcome in (("", "Nothing was removed"), ("y", "Removed lab")):
        process = pexpect.spawn(
            COMMAND, ["sandbox", "rm", "lab"], env=build_environment(settings.home)
        )
        process.expect_exact("[y/N]")
        process.sendline(answer)
        process.expect(outcome)
        process.close()
    assert "No persistent sandboxes" in run_cli().stdout
