"""The members of a room: their display names, open connections and rate limits."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from codriver.bridge.room import limits
from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.events import Joined, Member
from codriver.bridge.room.permissions import OWNER, BusyError, RefusedError, has_permission
from codriver.bridge.token_bucket import TokenBucket
from codriver.sandbox.output import printable

RESERVED_NAMES = ("ai", "codriver", OWNER.name)


class MemberRegistry:
    def __init__(self, event_log: EventLog) -> None:
        self._event_log, self._state = event_log, event_log.state
        self.connections: Counter[Member] = Counter()
        self._buckets: dict[str, TokenBucket] = defaultdict(
            lambda: TokenBucket(limits.MESSAGE_BURST, limits.MESSAGES_PER_SECOND)
        )

    def add_member(self, member: Member) -> Member:
        """Return `member` with a sanitized name, or with its id as the name if that is taken."""
        if self._state.members.get(member.id) == member:
            return member
        name = " ".join(printable(member.name).split())[:80]
        is_taken = not name or self._is_name_taken(name, member.id)
        member = replace(member, name=member.id if is_taken else name)
        if self._state.members.get(member.id) != member:
            self._event_log.record_event(Joined(member))
        return member

    def find_member(self, name: str) -> Member:
        """An id or an account takes precedence over a display name, which anyone can choose."""
        key = _normalize_name(name)
        members = [member for member in self._state.members.values() if member.verified]
        matches = [
            m for m in members if key in map(_normalize_name, (m.id, m.id.partition(":")[2]))
        ]
        matches = matches or [m for m in members if _normalize_name(m.name) == key]
        if len(matches) > 1:
            member_ids = " or ".join(member.id for member in matches)
            raise RefusedError(f"{name} could be {member_ids}. Give one of those.")
        if not matches:
            raise RefusedError(
                f"No member is called {name}. "
                "They must be invited, or be logged in and have spoken."
            )
        return matches[0]

    def validate_new_name(self, name: str) -> None:
        if not name.isprintable() or " " in name or not 0 < len(name) <= limits.MAX_NAME_CHARACTERS:
            raise RefusedError(
                f"A name is one word of up to {limits.MAX_NAME_CHARACTERS} characters."
            )
        if self._is_name_taken(name):
            raise RefusedError(f"The name {name} is taken. Choose another.")

    def _is_name_taken(self, name: str, member_id: str = "") -> bool:
        """Whether `name` is reserved, or belongs to a member other than `member_id`."""
        names = [member.name for member in self._state.members.values() if member.id != member_id]
        if member_id != OWNER.id:
            names += RESERVED_NAMES
        return _normalize_name(name) in map(_normalize_name, names)

    def enforce_rate_limit(self, member: Member) -> None:
        if not self._buckets[member.id].try_take_token():
            raise BusyError(f"Too fast: send {limits.MESSAGES_PER_SECOND} messages a second.")

    def find_invited_member(self, name: str) -> Member | None:
        """Return the member whom an invitation gave exactly this name."""
        members = map(self._state.members.get, self._state.invitation_seqs)
        return next((member for member in members if member and member.name == name), None)

    @contextmanager
    def track_presence(self, member: Member) -> Iterator[None]:
        """Count a connection of `member` that displays the terminal and can send keys."""
        self.connections[member] += 1
        self._event_log.changed.notify_all()
        try:
            yield
        finally:
            self.connections -= Counter([member])
            self._event_log.changed.notify_all()

    def is_connected(self, member: Member) -> bool:
        return any(connected.id == member.id for connected in self.connections)

    def is_attended(self) -> bool:
        """Whether a connected member may answer a command's input prompt."""
        return any(has_permission(self._state, member, "granted") for member in self.connections)


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().removeprefix("@")
