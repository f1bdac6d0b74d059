"""The hash chain over a log's events.

The chain covers a salted digest of each event, not the event itself. A redaction replaces the
event and its salt, and lists the new digest in its own link. Earlier hashes therefore stay valid,
and the original digest cannot be used to guess the removed text, because its salt is gone.
"""

import hashlib
import hmac
import os
import sqlite3

import msgspec
from msgspec import Struct

from codriver.bridge.room.events import Entry, Redacted

SCHEMA = """
CREATE TABLE chain (
    seq INTEGER PRIMARY KEY, salt BLOB NOT NULL, digest TEXT NOT NULL,
    rewrites TEXT NOT NULL, hash TEXT NOT NULL
)"""
SALT_BYTES = 16


class LogVerification(Struct, frozen=True, kw_only=True):
    # Every event matches the chain. False for a format 1 log, which has no chain.
    unaltered: bool
    is_chained: bool = True
    first_bad_seq: int | None = None
    # The last event that was verified, and its hash.
    last_seq: int = 0
    last_hash: str | None = None
    # Events 1 to `migrated_count` were hashed during the migration, not when they happened.
    migrated_count: int = 0
    # Events that a logged redaction rewrote.
    redacted_seqs: list[int] = []
    # The event that has `known_hash`; None if that hash is not in the verified chain.
    known_hash_seq: int | None = None


class HashChain:
    """Every method must run inside a transaction on `database`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    def create_table(self) -> None:
        """Adds the chain to a format 1 log, and links the events that it already has."""
        self._db.execute(SCHEMA)
        (event_count,) = self._db.execute("SELECT count(*) FROM events").fetchone()
        self._set_value("migrated_count", event_count)
        self._set_value("chain_head", _compute_initial_hash(event_count))
        for row in self._db.execute("SELECT seq, task, entry FROM events ORDER BY seq"):
            self.append_link(*row)

    def append_link(
        self, seq: int, task: int | None, entry: bytes, rewrites: dict[int, str] | None = None
    ) -> None:
        salt = os.urandom(SALT_BYTES)
        digest = _compute_digest(salt, task, entry)
        encoded = msgspec.json.encode(rewrites).decode() if rewrites else ""
        link_hash = _compute_link_hash(self.get_last_hash(), seq, digest, encoded)
        row = (seq, salt, digest, encoded, link_hash)
        self._db.execute("REPLACE INTO chain VALUES (?, ?, ?, ?, ?)", row)
        self._set_value("chain_head", link_hash)

    def replace_salt(self, seq: int, task: int | None, entry: bytes) -> str:
        """Returns the digest of a rewritten event, for the `rewrites` of the redaction's link."""
        salt = os.urandom(SALT_BYTES)
        self._db.execute("UPDATE chain SET salt = ? WHERE seq = ?", (salt, seq))
        return _compute_digest(salt, task, entry)

    def get_last_hash(self) -> str:
        return str(self._get_value("chain_head"))

    def find_altered_seqs(self) -> set[int]:
        """Returns the events whose content does not match their current digest."""
        rewrites = self._load_rewrites()
        return {
            seq
            for seq, task, entry, salt, digest in self._db.execute(
                "SELECT seq, task, CAST(entry AS BLOB), CAST(salt AS BLOB), digest "
                "FROM events LEFT JOIN chain USING (seq)"
            )
            if not salt or _compute_digest(salt, task, entry) != rewrites.get(seq, digest)
        }

    def verify_links(self, known_hash: str | None) -> LogVerification:
        stored_count = self._get_value("migrated_count")
        migrated_count = stored_count if isinstance(stored_count, int) else 0
        altered_seqs = self.find_altered_seqs()
        last_seq, last_hash, known_hash_seq = 0, _compute_initial_hash(migrated_count), None
        for seq, digest, rewrites, link_hash in self._db.execute(
            "SELECT seq, digest, rewrites, hash FROM events LEFT JOIN chain USING (seq) "
            "ORDER BY seq"
        ):
            expected_hash = _compute_link_hash(last_hash, seq, digest, rewrites)
            if seq != last_seq + 1 or seq in altered_seqs or link_hash != expected_hash:
                unaltered = False
                break
            last_seq, last_hash = seq, link_hash
            if link_hash == known_hash:
                known_hash_seq = seq
        else:
            # The stored head reveals events that were deleted from the end.
            unaltered = last_hash == self.get_last_hash()
        return LogVerification(
            unaltered=unaltered,
            first_bad_seq=None if unaltered else last_seq + 1,
            last_seq=last_seq,
            last_hash=last_hash if last_seq else None,
            migrated_count=migrated_count,
            redacted_seqs=sorted(self._load_rewrites()),
            known_hash_seq=known_hash_seq,
        )

    def _load_rewrites(self) -> dict[int, str]:
        """Only a `Redacted` event can rewrite, so that no rewrite is hidden from a reader."""
        digests: dict[int, str] = {}
        for entry, rewrites in self._db.execute(
            "SELECT CAST(entry AS BLOB), CAST(rewrites AS BLOB) FROM chain JOIN events USING (seq) "
            "WHERE rewrites != '' ORDER BY seq"
        ):
            try:
                if isinstance(msgspec.json.decode(entry, type=Entry).event, Redacted):
                    digests |= msgspec.json.decode(rewrites, type=dict[int, str])
            except msgspec.DecodeError:
                continue  # `verify` reports the damaged row.
        return digests

    def _get_value(self, key: str) -> object:
        row = self._db.execute("SELECT value FROM side WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def _set_value(self, key: str, value: str | int) -> None:
        self._db.execute("REPLACE INTO side VALUES (?, ?)", (key, value))


def _compute_initial_hash(migrated_count: int) -> str:
    return hashlib.sha256(f"codriver log\n{migrated_count}".encode()).hexdigest()


def _compute_digest(salt: bytes, task: int | None, entry: bytes) -> str:
    return hmac.digest(salt, f"{task or ''}\n".encode() + entry, "sha256").hex()


def _compute_link_hash(previous_hash: str, seq: int, digest: str, rewrites: str) -> str:
    return hashlib.sha256(f"{previous_hash}\n{seq}\n{digest}\n{rewrites}".encode()).hexdigest()
