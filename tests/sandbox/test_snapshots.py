import asyncio
import random

import msgspec
import pytest

from codriver.errors import ServiceError, UsageError
from codriver.sandbox.session import AsyncSandbox
from codriver.sandbox.snapshots import Snapshots, transfer
from codriver.sandbox.snapshots.chunk_store import ChunkStore

# Shares nothing with the code under test: `stat` and `md5sum` describe the files.
FINGERPRINT_SCRIPT = r"""
cd /; directories="workspace etc opt srv root tmp usr/share/dirb usr/local"
find $directories ! -type d ! -type s -exec stat -c '%N %F %a %u %g %h %s %.9Y' {} + | sort
find $directories -type d -exec stat -c '%N %a %u %g %.9Y' {} + | sort
find $directories -type f -exec md5sum {} + | sort
"""
CREATE_UNUSUAL_FILES = r"""
mkdir -p empty deep/er/still 'sp ace' $'new\nline' && chmod 2750 deep && chown 12:34 deep/er
echo one > deep/er/still/a; echo two > $'new\nline/b\tc'; echo three > $'\xff\xfe'; : > nothing
echo dash > ./-rf; echo star > '*'; echo slash > 'back\new'; echo é > café
echo long > "sp ace/$(printf 'n%.0s' {1..250})"; ln -s "$(printf 't%.0s' {1..300})" long-link
head -c 2500000 /dev/urandom > big; echo run > tool; chown 7:8 tool; chmod 4711 tool
ln -s /etc/passwd absolute; ln -s ../../nowhere dangling; ln -s deep to-dir; mkfifo pipe
ln tool tool-again; ln tool deep/tool; echo x > locked; chmod 0 locked
echo old > old; touch -d '1960-01-01 00:00:00.25' old
"""


async def run_script(sandbox, command):
    result = await sandbox.exec(f"set -e\n{command}")
    assert result.exit_code == 0, result.output
    return result.output


async def compute_fingerprint(sandbox):
    lines = (await run_script(sandbox, FINGERPRINT_SCRIPT)).splitlines()
    # podman mounts this file, and only its content is restored.
    return [line for line in lines if not line.startswith("'etc/hostname'")]


def count_stored_bytes(sandbox):
    return sum(path.stat().st_size for path in sandbox.directory.glob("checkpoints/*/*"))


@pytest.fixture
async def sandbox(shared_sandbox):
    """The module's sandbox, restored after each test."""
    await shared_sandbox.snapshots.take("clean")
    yield shared_sandbox
    await shared_sandbox.snapshots.restore("clean")
    shared_sandbox.snapshots.remove_name("clean")


async def test_a_wiped_workspace_and_an_edit_in_etc_are_restored_in_both_directions(sandbox):
    await run_script(sandbox, CREATE_UNUSUAL_FILES)
    before, snapshot_id = await compute_fingerprint(sandbox), await sandbox.snapshots.take()
    await run_script(sandbox, "rm -rf /workspace/*; echo x >> /etc/passwd; chmod 600 /etc/group")
    after, later_id = await compute_fingerprint(sandbox), await sandbox.snapshots.take()

    changed = await sandbox.snapshots.restore(snapshot_id)
    assert await compute_fingerprint(sandbox) == before
    assert {"/etc/passwd", "/etc/group", "/workspace/big", "/workspace/\\xff\\xfe"} <= set(changed)
    assert await sandbox.snapshots.list_changed(snapshot_id, await sandbox.snapshots.take()) == []

    assert await sandbox.snapshots.restore(later_id) == changed
    assert await compute_fingerprint(sandbox) == after


@pytest.mark.parametrize(
    "damage",
    [
        "rm big; mkdir -p big/in; rm -r deep; echo file > deep; rm to-dir; mkdir to-dir",
        "rm -r deep; ln -s /etc deep; rm tool; echo other > tool; ln -f old nothing",
        "rm -r /usr/share/dirb /etc/apt; mkdir /etc/apt /opt/new; echo a > /opt/new/a",
        "mv /etc/ssh /etc/moved; ln -s moved /etc/ssh; rm /etc/{issue,hosts}; mkdir /etc/issue",
        "echo x | tee -a /etc/host{s,name}; chown 5 /srv; touch -d 2001-01-01 /etc/motd big",
    ],
)
async def test_each_kind_of_change_is_undone_and_redone(sandbox, damage):
    await run_script(sandbox, CREATE_UNUSUAL_FILES)
    before, snapshot_id = await compute_fingerprint(sandbox), await sandbox.snapshots.take()
    await run_script(sandbox, damage)
    after, later_id = await compute_fingerprint(sandbox), await sandbox.snapshots.take()
    assert after != before
    await sandbox.snapshots.restore(snapshot_id)
    assert await compute_fingerprint(sandbox) == before
    await sandbox.snapshots.restore(later_id)
    assert await compute_fingerprint(sandbox) == after


async def test_random_histories_restore_in_any_order(sandbox):
    rng = random.Random(6)
    paths = ["a", "b", "a/a", "a/b", "a.b", "b/a", "a/a/a"]
    templates = ["mkdir -p {}", "echo $RANDOM >> {}", "rm -rf {}", "chmod 750 {}"]
    templates += ["mv -T {} {}", "ln -fT {} {}", "ln -sfT {} {}", "echo $RANDOM > {}"]
    history = []
    for _ in range(8):
        steps = [rng.choice(templates).format(*rng.sample(paths, 2)) for _ in range(8)]
        await sandbox.exec("\n".join(steps))
        history.append((await sandbox.snapshots.take(), await compute_fingerprint(sandbox)))
    for snapshot_id, expected in rng.sample(history, len(history)):
        await sandbox.snapshots.restore(snapshot_id)
        assert await compute_fingerprint(sandbox) == expected


async def test_an_edit_that_keeps_size_and_mtime_is_seen(sandbox):
    await run_script(sandbox, "echo aaaa > note")
    before, snapshot_id = await compute_fingerprint(sandbox), await sandbox.snapshots.take()
    for path in ("note", "/etc/debian_version"):
        await run_script(
            sandbox, f't=$(stat -c %y {path}); printf Z 1<>{path}; touch -d "$t" {path}'
        )
    assert await sandbox.snapshots.restore(snapshot_id) == [
        "/workspace/note",
        "/etc/debian_version",
    ]
    assert await compute_fingerprint(sandbox) == before


async def test_a_restore_touches_only_what_differs(sandbox):
    await run_script(sandbox, "mkdir d; echo keep > d/keep; echo one > d/edit")
    snapshot_id, stamp = (
        await sandbox.snapshots.take(),
        await run_script(sandbox, "stat -c '%i %z' d/keep"),
    )
    await run_script(sandbox, "echo two > d/edit")
    assert await sandbox.snapshots.restore(snapshot_id) == ["/workspace/d/edit"]
    assert await run_script(sandbox, "stat -c '%i %z' d/keep") == stamp


async def test_unchanged_files_are_not_read_again_even_by_a_new_process(sandbox):
    await run_script(sandbox, "head -c 3000000 /dev/urandom > big")
    snapshot_id = await sandbox.snapshots.take()
    for chunk in (chunks := list(sandbox.directory.glob("checkpoints/chunks/*"))):
        chunk.rename(sandbox.directory / chunk.name)
    assert await Snapshots(sandbox).take() == snapshot_id
    assert not list(sandbox.directory.glob("checkpoints/chunks/*"))
    for chunk in chunks:
        (sandbox.directory / chunk.name).rename(chunk)


async def test_pruning_frees_disk_and_spares_named_and_retained_checkpoints(shared_sandbox):
    sandbox, snapshot_ids = shared_sandbox, []
    empty = await sandbox.snapshots.take()
    for name in ("named", None, None, None):
        await run_script(sandbox, "head -c 2000000 /dev/urandom > big")
        snapshot_ids.append(
            (await sandbox.snapshots.take(name), await run_script(sandbox, "md5sum big"))
        )
    await sandbox.snapshots.restore(empty)
    sandbox.snapshots.prune_unused([empty, snapshot_ids[2][0]])
    assert 4_000_000 < count_stored_bytes(sandbox) < 4_500_000
    for snapshot_id, checksum in (("named", snapshot_ids[0][1]), snapshot_ids[2]):
        await sandbox.snapshots.restore(snapshot_id)
        assert await run_script(sandbox, "md5sum big") == checksum
    with pytest.raises(UsageError, match="no snapshot.*named"):
        await sandbox.snapshots.restore(snapshot_ids[1][0])
    sandbox.snapshots.remove_name("named")
    await sandbox.snapshots.restore(empty)
    sandbox.snapshots.prune_unused([])
    assert count_stored_bytes(sandbox) < 100_000


async def test_names_are_checked_and_never_overwritten(sandbox):
    await sandbox.snapshots.take("first")
    for name in ("first", "../x", "@1", "", "a b", "n" * 65):
        with pytest.raises(UsageError):
            await sandbox.snapshots.take(name)
    assert sandbox.snapshots.list_names() == ["clean", "first"]
    sandbox.snapshots.remove_name("first")


async def test_damaged_data_is_found_before_any_file_is_touched(sandbox):
    await run_script(sandbox, "echo only here > precious")
    snapshot_id = await sandbox.snapshots.take()
    await run_script(sandbox, "echo newer > precious; echo x > added")
    before = await compute_fingerprint(sandbox)
    chunks = sandbox.directory.glob("checkpoints/chunks/*")
    chunk = next(path for path in chunks if path.read_bytes() == b"only here\n")
    chunk.write_bytes(b"bit rotten")
    with pytest.raises(ServiceError, match="damaged"):
        await sandbox.snapshots.restore(snapshot_id)
    assert await compute_fingerprint(sandbox) == before


async def test_a_restore_that_is_interrupted_leaves_a_rollback_snapshot(sandbox):
    # This `tar` hangs, so the restore stops half-way: it has removed files and written none.
    hanging_tar = '[ $1 = x -a -e /run/hang ] && sleep 99; exec /bin/tar "$@"'
    await sandbox.write_file("/usr/local/bin/tar", hanging_tar)
    await run_script(sandbox, "chmod +x /usr/local/bin/tar; echo old > old")
    snapshot_id = await sandbox.snapshots.take()
    await run_script(sandbox, "rm old; echo newest > unsaved; touch /run/hang")
    before = await compute_fingerprint(sandbox)
    restore_task = asyncio.create_task(sandbox.snapshots.restore(snapshot_id))
    await run_script(sandbox, "while [ -e unsaved ]; do sleep 0.02; done")
    restore_task.cancel()
    await asyncio.gather(restore_task, return_exceptions=True)

    await run_script(sandbox, "rm /run/hang")
    await sandbox.snapshots.take()
    sandbox.snapshots.prune_unused([])
    _, rollback_name = sandbox.snapshots.list_names()
    await sandbox.snapshots.restore(rollback_name)
    sandbox.snapshots.remove_name(rollback_name)
    assert await compute_fingerprint(sandbox) == before


async def test_the_shell_keeps_working_in_a_directory_that_was_removed_and_restored(sandbox):
    await sandbox.run("mkdir loot; cd loot; echo here > note")
    snapshot_id = await sandbox.snapshots.take()
    await sandbox.run("rm -rf /workspace/*")
    await sandbox.snapshots.restore(snapshot_id)
    assert (await sandbox.run("cat note; cd /workspace")).output == "here\n"


async def test_a_newer_format_is_refused_and_unchanged(sandbox):
    index = sandbox.directory / "checkpoints/index"
    original, newer = index.read_bytes(), msgspec.msgpack.encode({"format": 99, "names": 1})
    index.write_bytes(newer)
    with pytest.raises(ServiceError, match="format 99.*upgrade"):
        await Snapshots(sandbox).take()
    assert index.read_bytes() == newer
    index.write_bytes(original)


async def test_the_store_is_private_and_invisible_to_the_sandbox(sandbox):
    await run_script(sandbox, "echo needle-$((6 * 7)) > secret")
    await sandbox.snapshots.take()
    assert await run_script(sandbox, "grep -rls needle-42 /workspace /tmp /run /root /etc") == (
        "/workspace/secret\n"
    )
    assert not [
        path for path in sandbox.directory.glob("checkpoints/**/*") if path.stat().st_mode & 0o77
    ]


async def test_a_sandbox_without_its_own_tools_is_restored(settings):
    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        await run_script(sandbox, "echo mine > note; echo added > /etc/added")
        before, snapshot_id = await compute_fingerprint(sandbox), await sandbox.snapshots.take()
        await sandbox.run("rm -rf /usr/bin /etc/a* /workspace/*; echo later > /workspace/later")
        damaged_id = await sandbox.snapshots.take()
        assert "/workspace/later" in await sandbox.snapshots.list_changed(snapshot_id, damaged_id)
        await sandbox.snapshots.restore(snapshot_id)
        assert await compute_fingerprint(sandbox) == before
        assert (await sandbox.run("cat /workspace/note")).output == "mine\n"


async def test_reset_gives_the_image_and_can_be_undone(settings):
    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        await run_script(sandbox, "mkdir d; echo mine > d/note; echo a > /opt/added; rm /etc/motd")
        snapshot_id = await sandbox.snapshots.take()
        await sandbox.snapshots.reset_sandbox()
        assert (
            await run_script(sandbox, "ls -A /workspace; find /opt /etc/motd")
            == "/opt\n/etc/motd\n"
        )
        await sandbox.snapshots.restore(snapshot_id)
        assert (
            await run_script(sandbox, "cat d/note /opt/added; test ! -e /etc/motd") == "mine\na\n"
        )


async def scan_changes(sandbox, command):
    earlier = await sandbox.snapshots.scan_files()
    await sandbox.run(command)
    return (await sandbox.snapshots.scan_files()).list_changed_since(earlier)


async def test_a_scan_names_what_was_created_changed_and_deleted(sandbox):
    await run_script(sandbox, "mkdir d; echo a > d/edit; echo a > gone; echo a > same")
    assert await scan_changes(sandbox, "cat same; seq 100000") == []
    command = "echo b > d/edit; rm gone; touch /tmp/new 'é x'"
    expected = ["/workspace/d/edit", "/workspace/gone", "/workspace/é x", "/tmp/new"]
    assert await scan_changes(sandbox, command) == expected


async def test_a_scan_sees_the_images_files_change(settings):
    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        command = "rm /usr/share/john/password.lst; echo x | tee -a /etc/motd /usr/share/nmap/*-rpc"
        expected = ["/etc/motd", "/usr/share/john/password.lst", "/usr/share/nmap/nmap-rpc"]
        assert await scan_changes(sandbox, command) == expected
        assert await scan_changes(sandbox, "mkdir /var/lib/x; chmod 700 /opt") == [
            "/opt",
            "/var/lib/x",
        ]


async def test_a_scan_misses_nothing_among_thousands_of_files(sandbox):
    await run_script(sandbox, "mkdir -p a/b; cd a/b; seq 3000 | xargs touch")
    expected = [f"/workspace/a/b/{name}" for name in ("1", "2999", "new")]
    assert await scan_changes(sandbox, "rm a/b/1; echo x | tee a/b/{2999,new}") == expected


@pytest.mark.parametrize(
    "offsets", [[], [0, 5 << 20, 900 << 30], [index * 70_001 for index in range(100)]]
)
async def test_a_sparse_file_costs_its_data_and_is_restored_sparse(sandbox, offsets):
    name = "dïsk-\\xff-" + "n" * 120
    await run_script(
        sandbox,
        f"truncate -s 1T $'{name}'; ln d* link; for offset in {' '.join(map(str, offsets))}; do "
        "echo $offset | dd of=link bs=1 seek=$offset conv=notrunc status=none; done",
    )
    inspect = (
        "stat -c '%N %s %h %.9Y' *; test $(stat -c %b link) -lt 2000; head -c 8M link | md5sum; "
        "dd if=link bs=16 skip=900G iflag=skip_bytes count=1 status=none | xxd"
    )
    expected, initial_bytes = await run_script(sandbox, inspect), count_stored_bytes(sandbox)
    snapshot_id = await sandbox.snapshots.take()
    assert count_stored_bytes(sandbox) - initial_bytes < 600_000
    await run_script(sandbox, "rm *")
    await sandbox.snapshots.restore(snapshot_id)
    assert await run_script(sandbox, inspect) == expected
    assert await sandbox.snapshots.list_changed(snapshot_id, await sandbox.snapshots.take()) == []


DEEP_PATH = "d=$(printf 'd%.0s' {1..200}); for _ in {1..30}; do mkdir $d; cd $d; done; echo x > f"


@pytest.mark.parametrize(
    ("command", "unsaved_path", "reason"),
    [
        ("head -c 30M /dev/zero | tr '\\0' x > big; ln big bigger", "/workspace/big", "too large"),
        (DEEP_PATH, "/workspace/ddd", "longer than"),
        ("mkdir -p 'é [*]/b'; cd é*/b; seq 6000 | xargs touch", "/workspace/é [*]/b", "too many"),
        ("seq 6000 | xargs touch", "/workspace", "too many"),
        ("cd /opt; seq 6000 | xargs touch", "/opt", "too many"),
    ],
    ids=["large", "deep", "many", "many-in-workspace", "many-in-system"],
)
async def test_a_path_over_a_limit_is_named_and_blocks_no_restore(
    sandbox, monkeypatch, command, unsaved_path, reason
):
    monkeypatch.setattr(ChunkStore, "get_free_bytes", lambda _: 20 << 20)
    monkeypatch.setattr(transfer, "MAX_LISTING_BYTES", 300_000)
    await run_script(sandbox, "echo mine > note")
    expected, initial = await compute_fingerprint(sandbox), await sandbox.snapshots.take()
    await run_script(sandbox, command)
    with pytest.raises((ServiceError, UsageError)) as error:
        await sandbox.snapshots.take()
    assert unsaved_path in str(error.value)

    partial = await sandbox.snapshots.take(partial=True)
    unsaved = await sandbox.snapshots.list_unsaved(partial)
    assert unsaved
    assert all(path.startswith(unsaved_path) and reason in unsaved[path] for path in unsaved)

    # A restore of the partial checkpoint leaves the unsaved paths alone.
    hash_listing = "find /workspace /opt -printf '%p %s\\n' | sort | md5sum"
    listing_hash = await run_script(sandbox, hash_listing)
    await run_script(sandbox, "echo x > /tmp/added")
    assert (
        await sandbox.snapshots.list_unsaved(await sandbox.snapshots.take(partial=True), partial)
        == {}
    )
    assert await sandbox.snapshots.restore(partial, partial=True) == ["/tmp/added"]
    assert await run_script(sandbox, hash_listing) == listing_hash

    assert await sandbox.snapshots.list_unsaved(partial, initial) == unsaved
    await sandbox.snapshots.restore(initial, partial=True)
    assert await compute_fingerprint(sandbox) == expected


SQLITE_WRITER = """
import sqlite3, time
db = sqlite3.connect("data.db", isolation_level=None)
db.executescript('''
    PRAGMA synchronous = OFF; CREATE TABLE t (v); CREATE INDEX i ON t (v);
    INSERT INTO t WITH RECURSIVE n(x) AS (VALUES (1) UNION SELECT x + 1 FROM n LIMIT 20000)
        SELECT randomblob(200) FROM n
''')
open("/run/ready", "w").close()
while True:
    db.execute("UPDATE t SET v = randomblob(200) WHERE rowid IN (1, 20000, abs(random()) % 20000)")
    time.sleep(0.005)
"""
# Renames one file back and forth, and keeps a counter equal in two files.
COUNTER_WRITER = """
import itertools, os
files = [os.open(name, os.O_RDWR | os.O_CREAT) for name in ("a", "z")]
open("token-0", "w").write("x")
for count in itertools.count():
    for file in files:
        os.pwrite(file, b"%12d" % count, 0)
    os.rename(f"token-{count % 2}", f"token-{(count + 1) % 2}")
    count or open("/run/ready", "w").close()
"""
MMAP_WRITER = """
import itertools, mmap
files = [open(name, "w+b", 0) for name in ("a", "z")]
mappings = [mmap.mmap(file.fileno(), file.write(bytes(8))) for file in files]
for count in itertools.count():
    for mapping in mappings:
        memoryview(mapping).cast("Q")[0] = count
    count or open("/run/ready", "w").close()
"""


@pytest.mark.parametrize(
    ("writer", "check"),
    [
        (SQLITE_WRITER, "test \"$(sqlite3 data.db 'PRAGMA integrity_check')\" = ok"),
        (COUNTER_WRITER, 'test "$(cat token-*)" = x; [[ $(($(<a) - $(<z))) = [01] ]]'),
        (MMAP_WRITER, "[[ $(($(od -An -td8 a) - $(od -An -td8 z))) = [01] ]]"),
    ],
    ids=["sqlite", "counter", "mmap"],
)
async def test_a_checkpoint_is_one_instant_while_a_process_writes(sandbox, writer, check):
    await sandbox.write_file("/run/writer.py", writer)
    await sandbox.run("rm -f /run/ready; python3 /run/writer.py & echo $! > /run/writer.pid")
    await run_script(sandbox, "until [ -e /run/ready ]; do sleep 0.02; done")
    try:
        snapshot_ids = [await sandbox.snapshots.take() for _ in range(4)]
        assert "T" not in await run_script(sandbox, "ps -o stat= -p $(< /run/writer.pid)")
    finally:
        await sandbox.run("kill -9 $!; wait")
    assert len(set(snapshot_ids)) == 4
    for snapshot_id in snapshot_ids:
        await sandbox.snapshots.restore(snapshot_id)
        await run_script(sandbox, check)


async def test_processes_resume_after_an_error_in_the_frozen_pass(sandbox, monkeypatch):
    await sandbox.write_file("/run/writer.py", COUNTER_WRITER)
    await sandbox.run("rm -f /run/ready; python3 /run/writer.py & echo $! > /run/writer.pid")
    await run_script(sandbox, "until [ -e /run/ready ]; do sleep 0.02; done")
    get_state, save, states = (
        "ps -o stat= -p $(< /run/writer.pid)",
        transfer.FileTransfer.save_files,
        [],
    )

    async def fail_second_save(*arguments):
        states.append(await run_script(sandbox, get_state))
        if len(states) == 2:
            raise OSError(28, "No space left on device")
        return await save(*arguments)

    monkeypatch.setattr(transfer.FileTransfer, "save_files", fail_second_save)
    try:
        with pytest.raises(ServiceError, match="No space"):
            await sandbox.snapshots.take()
        states.append(await run_script(sandbox, get_state))
    finally:
        await sandbox.run("kill -9 $!; wait")
    assert ["T" in state for state in states] == [False, True, False]
