"""The SQLite database of a room's events, and the lock on the home directory."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from codriver.bridge.room.events import Entry
from codriver.bridge.room.hash_chain import HashChain, LogVerification
from codriver.bridge.room.migration import upgrade_format_1_entries
from codriver.errors import ServiceError, UsageError
from codriver.filesystem import lock_file

FORMAT = 2
FORMAT_1_SCHEMA = (
    "CREATE TABLE events (seq INTEGER PRIMARY KEY, task INTEGER, entry BLOB NOT NULL)",
    "CREATE INDEX by_task ON events (task) WHERE task IS NOT NULL",
    "CREATE TABLE side (key TEXT PRIMARY KEY, value BLOB NOT NULL)",
)
LOCK_TIMEOUT_SECONDS = 30
READ_BATCH_SIZE = 500
_decode_entry = msgspec.json.Decoder(Entry).decode
_locked_homes: set[Path] = set()


class StoreError(ServiceError):
    """The log cannot be read or written."""


class HomeLockedError(UsageError):
    """Another process serves the home."""


class EventStore:
    """The key-value table `side` is private: token hashes, a paused task and cursors."""

    def __init__(self, home: Path, name: str, *, migrate: bool = True) -> None:
        """Without `migrate`, a format 1 log is left as it is, and can only be read."""
        self.path = get_room_directory(home, name) / "log.sqlite"
        with self._translate_errors():
            for directory in (home, *reversed(self.path.parents[:2])):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite does not wait for its own lock when it switches a new file to WAL mode.
            with lock_file(self.path.parent):
                if not self.path.exists():
                    self.path.touch(mode=0o600)
                self._db = sqlite3.connect(self.path, LOCK_TIMEOUT_SECONDS, isolation_level=None)
                self._chain = HashChain(self._db)
                try:
                    self._prepare_schema(migrate)
                except BaseException:
                    self.close()
                    raise

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def write_transaction(self) -> Iterator[None]:
        """Excludes every other writer. A nested call joins the outer transaction."""
        if self._db.in_transaction:
            yield
            return
        with self._translate_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def append_entry(self, entry: Entry, rewrites: dict[int, str] | None = None) -> None:
        row = (entry.seq, entry.task, msgspec.json.encode(entry))
        with self.write_transaction():
            self._db.execute("INSERT INTO events VALUES (?, ?, ?)", row)
            self._chain.append_link(*row, rewrites)

    def rewrite_entries(self, transform: Callable[[Entry], Entry]) -> dict[int, str]:
        """Returns the `rewrites` to append with a `Redacted` event in the same transaction."""
        altered_seqs = self._chain.find_altered_seqs()
        rewrites = {}
        for entry in self.read_after(0):
            if (rewritten := transform(entry)) != entry:
                data = self._update_entry(rewritten)
                digest = self._chain.replace_salt(entry.seq, entry.task, data)
                # A redaction must not make an event that was tampered with verify again.
                rewrites[entry.seq] = "" if entry.seq in altered_seqs else digest
        return rewrites

    def purge_deleted_data(self) -> None:
        """Removes old row versions from the free pages and the write-ahead log."""
        with self._translate_errors():
            self._db.execute("VACUUM")
            is_busy = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        if is_busy:
            raise StoreError(
                f"another program is reading {self.path}, so the removed text may remain in its "
                "write-ahead log. Close that program and repeat the command."
            )

    def verify_chain(self, known_hash: str | None = None) -> LogVerification:
        with self._translate_errors(), self._db:
            self._db.execute("BEGIN")
            if not self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'chain'").fetchone():
                is_chained = self.get_format() > 1
                return LogVerification(
                    unaltered=False, is_chained=is_chained, first_bad_seq=1 if is_chained else None
                )
            return self._chain.verify_links(known_hash and known_hash.strip().lower())

    def read_after(self, seq: int, limit: int = -1) -> Iterator[Entry]:
        """Reads in batches, so that a slow consumer holds no lock."""
        while limit:
            size = READ_BATCH_SIZE if limit < 0 else min(limit, READ_BATCH_SIZE)
            with self._translate_errors():
                query = "SELECT seq, entry FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
                rows = self._db.execute(query, (seq, size)).fetchall()
                entries = [_decode_entry(entry) for _, entry in rows]
            yield from entries
            if len(rows) < size:
                return
            seq, limit = rows[-1][0], limit - size

    def read_before(self, seq: int, limit: int) -> list[Entry]:
        return list(self._select_entries("seq < ? ORDER BY seq DESC LIMIT ?", seq, limit))[::-1]

    def read_task_entries(self, task_id: int, limit: int = -1) -> list[Entry]:
        return list(self._select_entries("task = ? ORDER BY seq LIMIT ?", task_id, limit))

    def read_matching(
        self, like: str, glob: str | None, before: int, ignored_texts: Sequence[str]
    ) -> Iterator[Entry]:
        """Entries before seq `before` whose JSON matches the SQL patterns, newest first.

        `glob` is for text outside ASCII. It is slow, so entries that are all ASCII skip it.
        A match inside one of `ignored_texts` does not count.
        """
        text = "CAST(entry AS TEXT)"
        filtered_text = "replace(" * len(ignored_texts) + text + ", ?, '')" * len(ignored_texts)
        where = f"seq < ? AND {filtered_text} LIKE ? ESCAPE '^'"
        values: list[int | str] = [before, *ignored_texts, like]
        if glob is not None:
            where += f" AND length({text}) < length(entry) AND {text} GLOB ?"
            values.append(glob)
        return self._select_entries(f"{where} ORDER BY seq DESC", *values)

    def get_format(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def get_value(self, key: str) -> Any:
        with self._translate_errors():
            row = self._db.execute("SELECT value FROM side WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def set_value(self, key: str, value: bytes | str | int) -> None:
        with self._translate_errors():
            self._db.execute("REPLACE INTO side VALUES (?, ?)", (key, value))

    def _update_entry(self, entry: Entry) -> bytes:
        data = msgspec.json.encode(entry)
        self._db.execute("UPDATE events SET entry = ? WHERE seq = ?", (data, entry.seq))
        return data

    def _prepare_schema(self, migrate: bool) -> None:
        version = self.get_format()
        if version > FORMAT:
            raise StoreError(
                f"{self.path} has format {version}, and this codriver reads up to {FORMAT}. "
                "Upgrade codriver. Nothing was changed."
            )
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA secure_delete = ON")
        if version == 0 or (version == 1 and migrate):
            with self.write_transaction():
                if version == 0:
                    for statement in FORMAT_1_SCHEMA:
                        self._db.execute(statement)
                upgraded_entries = upgrade_format_1_entries(self.read_after(0))
                for stored, upgraded in zip(self.read_after(0), upgraded_entries, strict=True):
                    if upgraded != stored:
                        self._update_entry(upgraded)
                self._chain.create_table()
                self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def _select_entries(self, where: str, *values: int | str) -> Iterator[Entry]:
        with self._translate_errors():
            for (entry,) in self._db.execute(f"SELECT entry FROM events WHERE {where}", values):
                yield _decode_entry(entry)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
            raise StoreError(
                f"cannot use {self.path}: {error}. If the disk is full, free some space and "
                "start again; what was logged is kept."
            ) from None


def get_room_directory(home: Path, name: str) -> Path:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise UsageError(f"{name!r} cannot name a room: use up to 64 letters, digits and . _ -")
    return home / "rooms" / name


def read_entries(home: Path, name: str) -> Iterator[Entry]:
    """Needs no lock, so it works while a server runs."""
    with closing(_open_existing_store(home, name)) as store:
        entries = store.read_after(0)
        yield from upgrade_format_1_entries(entries) if store.get_format() == 1 else entries


def verify_log(home: Path, name: str, known_hash: str | None = None) -> LogVerification:
    """Checks the hash chain, and looks up `known_hash`, a last hash from an earlier report."""
    with closing(_open_existing_store(home, name)) as store:
        return store.verify_chain(known_hash)


def _open_existing_store(home: Path, name: str) -> EventStore:
    if not (get_room_directory(home, name) / "log.sqlite").exists():
        rooms = ", ".join(sorted(path.name for path in home.glob("rooms/*"))) or "none yet"
        raise UsageError(
            f"there is no room {name} in {home} (rooms: {rooms}); see --room and --home. "
            "`codriver log --list` lists the records."
        )
    return EventStore(home, name, migrate=False)


@contextmanager
def lock_home(home: Path) -> Iterator[None]:
    """One process serves a home. The kernel frees the lock when that process dies."""
    home = home.resolve()
    if home in _locked_homes:
        yield
        return
    with ExitStack() as stack:
        try:
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(lock_file(home / "lock", wait=False))
        except BlockingIOError:
            raise HomeLockedError(
                f"another codriver is already serving {home}. Reach it with `codriver join LINK`, "
                "stop it, or give another --home."
            ) from None
        except OSError as error:
            message = f"cannot use {home} as the home: {error.strerror}; see --home"
            raise UsageError(message) from None
        _locked_homes.add(home)
        stack.callback(_locked_homes.remove, home)
        yield
