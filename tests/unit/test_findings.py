"""`report_finding`, nmap's XML, diffs, archives and search, without a container."""

import io
import json
import random
import tarfile
import zipfile
from contextlib import closing

import pytest

from codriver.bridge.harness.events import CallFinished, CallStarted, FindingReported
from codriver.bridge.harness.result import Step
from codriver.bridge.room import events as e
from codriver.bridge.room.checkpoints import INCIDENTAL_PATH
from codriver.bridge.room.directory_archive import build_upload_tar, convert_tar_to_zip
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.permissions import OWNER, RefusedError
from codriver.bridge.room.search import search_log
from codriver.bridge.room.task_diffs import compare_texts
from codriver.bridge.room.undo_history import UndoHistory
from codriver.bridge.views import host_table
from codriver.bridge.views.host_table import Host, Service, merge_scans, parse_scan
from codriver.sandbox.redaction import Redactor
from codriver.sandbox.snapshots.chunk_store import ChunkStore
from codriver.sandbox.snapshots.listing import FileMetadata
from codriver.sandbox.snapshots.manifest import ManifestEntry
from tests.support.findings import build_host_xml, build_scan_xml, make_finding_call
from tests.support.memory_sandbox import MemorySandbox
from tests.support.scripted import make_tool_call
from tests.support.task_loop import TaskLoop


@pytest.mark.parametrize("evidence", [[], [0], [-1], [2], [3], [4], [1, 99]])
async def test_a_finding_must_cite_steps_that_ran(model, evidence):
    loop = TaskLoop(MemorySandbox(), model)
    result = await loop.run_task(
        make_tool_call("write_file", path="scan.txt", content="21/tcp open"),
        make_tool_call("no_such_tool"),
        make_finding_call("Real", [1]),
        make_finding_call("Invented", evidence),
        "BLOCKED: enough",
    )
    assert [(finding.title, finding.evidence) for finding in result.findings] == [("Real", [1])]
    assert [event.finding for event in loop.hooks.get_events(FindingReported)] == result.findings
    assert result.steps[3].not_run == "refused" and "step 1: write_file" in result.steps[3].output


def parse_hosts(*documents):
    return merge_scans(parse_scan(f"{i}.xml", text.encode()) for i, text in enumerate(documents))


def test_later_scans_close_ports_and_keep_versions():
    table = parse_hosts(
        build_scan_xml(build_host_xml("10.0.0.10", {21: "", 80: ""}, closed=[22]), start=2),
        build_scan_xml(
            build_host_xml("10.0.0.10", {22: "OpenSSH", 80: "nginx"}),
            build_host_xml("10.0.0.9", {}),
            build_host_xml("10.0.0.8", {}, reason="user-set"),
        ),
    )
    services = [Service("tcp", 21, "open", "svc"), Service("tcp", 80, "open", "svc", "nginx")]
    assert table.hosts == [Host("10.0.0.9"), Host("10.0.0.10", [], services)]
    assert not table.warnings


def test_a_service_name_from_the_port_number_is_marked_as_guessed():
    text = build_scan_xml(build_host_xml("10.0.0.1", {80: "", 7070: ""}))
    text = text.replace("<service name", '<service method="probed" name', 1)
    [host] = parse_hosts(text.replace("<service name", '<service method="table" name')).hosts
    assert [service.name for service in host.services] == ["svc", "svc (guessed from the port)"]


def test_a_truncated_scan_gives_its_complete_hosts_and_a_warning():
    text = build_scan_xml(*(build_host_xml(f"10.0.0.{i}", {80: "x"}) for i in (1, 2)))
    for length in range(text.index("<host>"), len(text)):
        table = parse_hosts(text[:length])
        assert len(table.hosts) == text[:length].count("</host>") and table.warnings


@pytest.mark.parametrize(
    "document",
    [
        '<!DOCTYPE nmaprun [<!ENTITY a "10.0.0.1">]><nmaprun>HOST</nmaprun>',
        '<!DOCTYPE nmaprun [<!ENTITY a SYSTEM "scan.txt">]><nmaprun>&a;HOST</nmaprun>',
        "<nmaprun>HOST</nmaprun>",
        "<nmaprun>" + "<a>" * 1000,
        "<nmaprun>\0",
    ],
)
def test_entities_and_malformed_xml_give_a_warning_and_no_host(document):
    table = parse_hosts(document.replace("HOST", build_host_xml("&a;", {})))
    assert table.warnings and not table.hosts


def test_other_xml_is_ignored_and_the_table_is_bounded(monkeypatch):
    assert parse_scan("pom.xml", b"<project><nmaprun/></project>") is None
    assert parse_scan("odd.xml", b'<?xml version="1.0" encoding="x"?><nmaprun/>') is None
    monkeypatch.setattr(host_table, "MAX_ROW_COUNT", 3)
    table = parse_hosts(build_scan_xml(build_host_xml("::1", dict.fromkeys(range(9), "v" * 999))))
    assert [len(service.version) for service in table.hosts[0].services] == [200] * 3
    assert table.warnings == ["Only the first 3 rows are listed."]


def test_a_diff_turns_the_old_text_into_the_new_one():
    rng = random.Random(16)
    for _ in range(300):
        old = rng.choices("abc", k=rng.randrange(30))
        new = [rng.choice("abc") if rng.random() < 0.1 else it for it in old if rng.random() < 0.9]
        patched, index = [], 0
        for line in compare_texts(*("".join(f"{it}\n" for it in side) for side in (old, new))):
            if line[0] == "@":
                start, count = map(int, line.split()[1][1:].split(","))
                patched += old[index : (index := start - bool(count))]
                continue
            if line[0] != "+":
                assert old[index] == line[1:]
                index += 1
            if line[0] != "-":
                patched.append(line[1:])
        assert patched + old[index:] == new


@pytest.mark.parametrize("path", ["../x", "/etc/x", "a/../../x", ""])
def test_archive_paths_stay_inside_their_directory(path):
    with pytest.raises(RefusedError, match="invalid"):
        build_upload_tar(json.dumps([{"path": path}]).encode())
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(path))
    with pytest.raises(RefusedError, match="invalid"):
        convert_tar_to_zip(output.getvalue(), Redactor())


def test_a_downloaded_directory_hides_secrets_or_is_refused():
    redactor = Redactor({"KEY": "hunter22"})
    tar, _ = build_upload_tar(b'[{"path": "hunter22.txt", "size": 10}]\nk=hunter22')
    archive = zipfile.ZipFile(io.BytesIO(convert_tar_to_zip(tar, redactor)))
    assert archive.read("[secret KEY].txt") == b"k=[secret KEY]"
    tar, _ = build_upload_tar(b'[{"path": "core", "size": 9}]\n\0hunter22')
    with pytest.raises(RefusedError, match="core is a binary file"):
        convert_tar_to_zip(tar, redactor)


def test_search_is_literal_ignores_case_pages_and_forgets_redacted_text(tmp_path):
    def search(query, before=10**9):
        return search_log(tmp_path, "main", query, before, False, Redactor())

    with closing(EventStore(tmp_path, "main")) as store:
        log = EventLog(store)
        texts = ["50%_off^", 'say "a\\b"', "ПРИВЕТ Ünï", "[a-z]*?", "tab\there", "Hunter22"]
        for text in [*texts, *["repeated"] * 60]:
            log.record_event(e.Said(OWNER, text))
        log.record_event(CallStarted("run_shell", {"command": "uname"}))
        log.record_event(
            CallFinished(Step("run_shell", {"command": "uname"}, 0, "a\nb Linux c\nd"))
        )
        for seq, text in enumerate(texts, 1):
            assert [hit.seq for hit in search(text.swapcase()).hits] == [seq]
        assert [hit.excerpt for hit in search("linux").hits] == [("b ", "Linux", " c")]
        assert [hit.title for hit in search("uname").hits] == ["AI ran uname"]
        assert not search("exit_code").hits
        assert len(search("repeated", search("repeated").next_before).hits) == 10
        log.redact_entries(OWNER, Redactor({"KEY": "Hunter22"}), always_log=True)
        store.purge_deleted_data()
        assert not search("hunter").hits
        for path in store.path.parent.iterdir():
            assert b"hunter22" not in path.read_bytes().lower()


def test_overlapping_tasks_are_one_undo_step_and_a_continued_task_keeps_its_first():
    history, started, ended = UndoHistory(), e.TaskStarted([]), e.TaskEnded(None)
    events = [(1, started), (1, e.Checkpointed("before", "a")), (2, started), (1, ended)]
    events += [(2, e.Checkpointed("before", "b")), (2, ended), (1, e.Checkpointed("after", "c"))]
    events += [(2, started), (2, e.Checkpointed("before", "c")), (2, ended)]
    for seq, (task_id, event) in enumerate([*events, (2, e.Checkpointed("after", "d"))], 1):
        history.apply_entry(e.Entry(seq, 0, task_id, event))
    steps = [(step.label, step.before, step.after) for step in history.steps]
    assert steps == [("tasks 1, 2", "a", "c"), ("task 2", "c", "d")]
    assert history.tasks[2].before == "a"


def test_only_histories_and_caches_are_incidental():
    for name in (".lesshst", ".local", ".local/state/lesshst", ".cache/pip/x", ".config/procps"):
        assert INCIDENTAL_PATH.fullmatch(f"/root/{name}")
    for path in ("/root/.bashrc", "/root/.local/bin/x", "/root/.config/x", "/workspace/.cache"):
        assert not INCIDENTAL_PATH.fullmatch(path)


def test_pruning_keeps_exactly_the_chunks_of_retained_snapshots(tmp_path):
    rng, stores, digests_by_id = random.Random(2), [ChunkStore(tmp_path) for _ in range(2)], {}
    for _ in range(60):
        store = rng.choices(stores, [5, 1])[0]
        digests = [store.write_chunk(b"%d" % n) for n in rng.choices(range(12), k=3)]
        entry = ManifestEntry(FileMetadata(b"f", b"", b"", b""), b"".join(digests))
        digests_by_id[store.write_manifest({b"/a": entry})] = digests
        digests_by_id = {id_: it for id_, it in digests_by_id.items() if rng.random() < 0.8}
        store.prune_unused(digests_by_id)
        expected = {digest.hex() for digests in digests_by_id.values() for digest in digests}
        assert {path.name for path in (tmp_path / "chunks").iterdir()} == expected
