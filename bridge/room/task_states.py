"""Stores each task's state for `/continue`, as a sequence of deltas in the private table."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from codriver.bridge.harness.state import TaskState
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.event_store import StoreError
from codriver.bridge.room.redaction import redact_value
from codriver.sandbox.redaction import Redactor

# The number of tasks whose last saved state stays in memory.
MAX_CACHED_TASKS = 16


class StateDelta(Struct, omit_defaults=True):
    """A key is the stored name of a `TaskState` field, or `name.name` in a mutable struct."""

    values: dict[str, Any] = {}
    # For a list: the index from which its items are replaced, and the new items.
    tails: dict[str, tuple[int, list[Any]]] = {}
    # For a dictionary that lost no key: its new and changed entries.
    entries: dict[str, dict[str, Any]] = {}


class SavedState:
    """A shallow copy of what the stored deltas of one task add up to."""

    def __init__(self, delta_count: int) -> None:
        self.delta_count = delta_count
        self._values: dict[str, Any] = {}

    def compute_delta(self, state: TaskState) -> StateDelta:
        """An unchanged item is the same object, so comparing it costs one pointer comparison."""
        delta = StateDelta()
        for name, value in _list_fields(state):
            saved = self._values.get(name, msgspec.UNSET)
            if saved is value or saved == value:
                continue
            if isinstance(saved, list):
                start = _count_common_items(saved, value)
                delta.tails[name] = start, value[start:]
            elif isinstance(saved, dict) and saved.keys() <= value.keys():
                changed_keys = (key for key in value if saved.get(key, msgspec.UNSET) != value[key])
                delta.entries[name] = {key: value[key] for key in changed_keys}
            else:
                delta.values[name] = value
            self._values[name] = value.copy() if isinstance(value, list | dict) else value
        return delta


class TaskStateStore:
    def __init__(self, event_log: EventLog) -> None:
        self._event_log, self._store = event_log, event_log.store
        self._saved_states: dict[int, SavedState] = {}

    def save_state(self, task_id: int, state: TaskState) -> None:
        # Removed until the write succeeds, so that a failed delta is not taken as stored.
        saved = self._saved_states.pop(task_id, None) or SavedState(len(self._read_rows(task_id)))
        delta = saved.compute_delta(state)
        if any(astuple(delta)):
            data = msgspec.json.encode(_redact_delta(delta, self._event_log.redactor))
            self._store.set_value(_get_key(task_id, saved.delta_count), data)
            saved.delta_count += 1
        self._saved_states[task_id] = saved
        if len(self._saved_states) > MAX_CACHED_TASKS:
            del self._saved_states[next(iter(self._saved_states))]

    def load_state(self, task_id: int) -> TaskState | None:
        """Returns None for a task that never started, or that an older release ran."""
        values: dict[str, Any] = {}
        try:
            for row in self._read_rows(task_id):
                delta = msgspec.json.decode(row, type=StateDelta)
                values |= delta.values
                for name, (start, items) in delta.tails.items():
                    values[name][start:] = items
                for name, entries in delta.entries.items():
                    values[name] |= entries
            return msgspec.convert(_nest_fields(values), TaskState) if values else None
        except msgspec.DecodeError as error:
            message = f"the saved state of task {task_id} in {self._store.path} is invalid: {error}"
            raise StoreError(message) from None

    def redact_states(self, task_ids: Iterable[int]) -> None:
        """Replaces each task's deltas with one, because an old delta holds superseded text."""
        for task_id in task_ids:
            state = None
            with self._store.write_transaction():
                # A state that cannot be decoded cannot be redacted, so it is erased.
                with suppress(StoreError):
                    state = self.load_state(task_id)
                for index in range(len(self._read_rows(task_id))):
                    self._store.set_value(_get_key(task_id, index), b"")
                self._saved_states.pop(task_id, None)
                if state:
                    self.save_state(task_id, state)
                    del self._saved_states[task_id]

    def _read_rows(self, task_id: int) -> list[bytes]:
        rows: list[bytes] = []
        while row := self._store.get_value(_get_key(task_id, len(rows))):
            rows.append(row)
        return rows


def _get_key(task_id: int, index: int) -> str:
    return f"task_state:{task_id}:{index}"


def _list_fields(struct: Struct, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in zip(struct.__struct_encode_fields__, astuple(struct), strict=True):
        if isinstance(value, Struct) and not value.__struct_config__.frozen:
            yield from _list_fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _count_common_items(old: list[Any], new: list[Any]) -> int:
    count = min(len(old), len(new))
    if old[:count] == new[:count]:
        return count
    return next(index for index in range(count) if old[index] != new[index])


def _redact_delta(delta: StateDelta, redactor: Redactor) -> StateDelta:
    """The field names are not redacted, although a short secret may occur in one."""
    tables = ({name: redact_value(it[name], redactor) for name in it} for it in astuple(delta))
    return StateDelta(*tables)


def _nest_fields(values: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in values.items():
        *parents, key = name.split(".")
        reduce(lambda table, parent: table.setdefault(parent, {}), parents, nested)[key] = value
    return nested
