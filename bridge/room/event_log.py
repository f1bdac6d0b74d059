"""Records events: each is stored, applied to the room state, then published to followers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable

from codriver.bridge.change_notifier import ChangeNotifier
from codriver.bridge.room import events as e
from codriver.bridge.room.event_store import EventStore
from codriver.bridge.room.events import Entry, Member, RoomEvent
from codriver.bridge.room.redaction import redact_value
from codriver.bridge.room.state import RoomState
from codriver.sandbox.redaction import Redactor

MAX_BACKLOG = 500
POLL_SECONDS = 0.25


class EventLog:
    """Several processes may each have an `EventLog` on one database."""

    def __init__(self, store: EventStore) -> None:
        self.store = store
        self.state = RoomState()
        self.changed = ChangeNotifier()
        self.redactor = Redactor()
        # Another process, which does not know the secrets, has logged one.
        self.has_unredacted_entries = False
        self._followers: set[asyncio.Queue[Entry]] = set()
        for entry in store.read_after(0):
            self.state.apply_entry(entry)

    def record_event(self, event: RoomEvent, task_id: int | None = None) -> None:
        if isinstance(event, e.TRANSIENT_EVENTS):
            self._publish_entry(self._redact_entry(Entry(0, time.time(), task_id, event)))
            return
        with self.store.write_transaction():
            self.load_new_entries()
            entry = self._append_entry(event, task_id)
        self._publish_entry(entry)

    def record_task(self, event: e.TaskQueued) -> int:
        """Return the task's id, which is unique across processes."""
        with self.store.write_transaction():
            self.load_new_entries()
            task_id = self.state.last_task_id + 1
            entry = self._append_entry(event, task_id)
        self._publish_entry(entry)
        return task_id

    def redact_entries(self, by: Member, redactor: Redactor, *, always_log: bool) -> None:
        """Rewrites the log and the state. Logs `Redacted` if `always_log` or an event changed."""
        with self.store.write_transaction():
            self.load_new_entries()
            rewrites = self.store.rewrite_entries(lambda entry: redact_value(entry, redactor))
            self.has_unredacted_entries = False
            if not rewrites and not always_log:
                return
            entry = self._append_entry(e.Redacted(by, len(rewrites)), None, rewrites)
        redact_value(self.state, redactor)
        self._publish_entry(entry)

    def load_new_entries(self) -> None:
        """Apply and publish the entries that other processes have logged."""
        for entry in self.store.read_after(self.state.seq):
            redacted = self._redact_entry(entry)
            self.has_unredacted_entries |= redacted != entry
            self._publish_entry(redacted)

    async def poll_log(self) -> None:
        """Runs until cancelled. Without it, foreign entries appear at the next `record`."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self.load_new_entries()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed.wait()

    async def follow_entries(self, seq: int) -> AsyncGenerator[Entry, None]:
        # Entries are redacted again on delivery, as a redaction may happen while they are queued.
        queue: asyncio.Queue[Entry] = asyncio.Queue()
        try:
            while True:
                if queue.empty() and seq < self.state.seq:
                    last_seq = min(self.state.seq, seq + MAX_BACKLOG)
                    # Entries past `state.seq` are foreign, and arrive once they are applied.
                    for entry in list(self.store.read_after(seq, MAX_BACKLOG)):
                        if entry.seq <= last_seq:
                            yield self._redact_entry(entry)
                    seq = last_seq
                    await asyncio.sleep(0)
                    continue
                if queue.empty():
                    self._followers.add(queue)
                entry = await queue.get()
                seq = entry.seq or seq
                yield self._redact_entry(entry)
        finally:
            self._followers.discard(queue)

    def _append_entry(
        self, event: RoomEvent, task_id: int | None, rewrites: dict[int, str] | None = None
    ) -> Entry:
        entry = self._redact_entry(Entry(self.state.seq + 1, time.time(), task_id, event))
        self.store.append_entry(entry, rewrites)
        return entry

    def _redact_entry(self, entry: Entry) -> Entry:
        # The firewall is rebuilt from these events, so their targets must stay exact.
        if isinstance(entry.event, e.ScopeChanged | e.Opened):
            return entry
        return redact_value(entry, self.redactor)

    def _publish_entry(self, entry: Entry) -> None:
        if entry.seq:
            self.state.apply_entry(entry)
            self.changed.notify_all()
        for queue in list(self._followers):
            queue.put_nowait(entry)
            if queue.qsize() >= MAX_BACKLOG:
                # A slow follower catches up from the store.
                self._followers.remove(queue)
