"""`codriver log` and `codriver report`. Both work while the room is being served."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import msgspec

from codriver.bridge.cli.arguments import REPORT_FORMATS
from codriver.bridge.config import Settings
from codriver.bridge.room.event_store import EventStore, read_entries, verify_log
from codriver.bridge.room.terminal_recording import export_asciicast
from codriver.bridge.views.audit_report import (
    describe_verification,
    format_timestamp,
    render_report,
)
from codriver.bridge.views.findings_report import render_findings_report
from codriver.bridge.views.text import format_entry
from codriver.errors import ServiceError, UsageError

SUFFIXES = {name: name for name in REPORT_FORMATS} | {"markdown": "md", "htm": "html"}


def print_log(settings: Settings, args: argparse.Namespace) -> int:

    if args.list:
        for name, timestamp in _list_records(settings.home):
            print(f"{format_timestamp(timestamp)}Z {name}")
        return 0
    name, has_entries = _select_record(settings), False
    for entry in read_entries(settings.home, name):
        if args.task not in (None, entry.task):
            continue
        has_entries = True
        if args.json:
            print(json.dumps(msgspec.to_builtins(entry)))
        elif text := format_entry(entry):
            prefix = f"{format_timestamp(entry.at)}Z "
            print(prefix + text.replace("\n", "\n" + " " * len(prefix)))
    if args.task is not None and not has_entries:
        raise UsageError(f"record {name} has no task {args.task}; `codriver log` shows all")
    return 0


def write_report(settings: Settings, args: argparse.Namespace) -> int:
    suffix_format = args.output and SUFFIXES.get(args.output.suffix[1:].lower())
    name = _select_record(settings)
    known_hash = (args.verify or "").strip().lower() or None
    verification = verify_log(settings.home, name, known_hash)
    if args.verify is not None:
        print(describe_verification(verification))
        if known_hash and (seq := verification.known_hash_seq) is None:
            print("The given hash is not in this log's verified chain.")
            return 1
        if known_hash:
            print(f"The given hash is that of event {seq}.")
        return int(not verification.unaltered)
    is_altered = verification.is_chained and not verification.unaltered
    if is_altered:
        print(f"codriver: {describe_verification(verification)}", file=sys.stderr)
    entries = read_entries(settings.home, name)
    if (report_format := args.format or suffix_format or "md") == "cast":
        if args.findings:
            raise UsageError("--findings is written as md, html or json, not as cast")
        chunks: Iterable[str] = export_asciicast(settings.home, name)
    else:
        render = render_findings_report if args.findings else render_report
        chunks = [render(entries, report_format, name, verification)]  # type: ignore[arg-type]
    if args.output and str(args.output) != "-":
        _write_private_file(args.output, chunks, args.force)
    else:
        sys.stdout.writelines(chunks)
    return int(is_altered)


def _list_records(home: Path) -> list[tuple[str, float]]:
    """Each record's name and the time of its last event, oldest first."""
    records = []
    for path in home.glob("rooms/*/log.sqlite"):
        with closing(EventStore(home, path.parent.name, migrate=False)) as store:
            records += [(path.parent.name, entry.at) for entry in store.read_before(sys.maxsize, 1)]
    return sorted(records, key=lambda record: record[1])


def _select_record(settings: Settings) -> str:
    """The room in the settings; if none was named and `main` is absent, the latest run or shell."""
    if "room" in settings.explicit_keys:
        return settings.room
    names = [path.parent.name for path in settings.home.glob("rooms/*/log.sqlite")]
    selected = settings.room
    if selected not in names:
        for name, _ in _list_records(settings.home):
            if name.startswith(("run-", "sandbox-")):
                selected = name
    if selected in names and len(names) > 1:
        print(
            f"codriver: showing {selected}, one of {len(names)} records; "
            "`codriver log --list` lists them, and --room NAME selects one",
            file=sys.stderr,
        )
    return selected


def _write_private_file(path: Path, chunks: Iterable[str], replace: bool) -> None:
    """Writes atomically, with mode 0600."""
    if os.path.lexists(path) and not (replace and path.is_file()):
        raise UsageError(f"{path} exists; give another name, or --force to replace a file")
    try:
        descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=".codriver-")
    except OSError as error:
        raise UsageError(f"cannot write in {path.parent}: {error.strerror}") from None
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.writelines(chunks)
        os.replace(temporary_path, path)
    except OSError as error:
        raise ServiceError(f"cannot write {path}: {error.strerror}") from None
    finally:
        Path(temporary_path).unlink(missing_ok=True)
