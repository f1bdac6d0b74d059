"""Bearer tokens that each authenticate one member. Only their hashes are stored."""

import hashlib
import secrets

from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.events import Invited, Joined, Member
from codriver.bridge.room.permissions import OWNER


class AccessTokens:
    def __init__(self, event_log: EventLog) -> None:
        self._event_log, self._store = event_log, event_log.store

    def issue_owner_token(self) -> str:
        """Earlier tokens stay valid, so that open pages survive a restart."""
        if OWNER.id not in self._event_log.state.members:
            self._event_log.record_event(Joined(OWNER))
        return self._issue_token(OWNER)

    def invite_member(self, by: Member, name: str, member: Member | None = None) -> str:
        """Invite a new member, or replace the tokens of `member`, who keeps their permissions."""
        member = member or Member(f"web:{secrets.token_hex(6)}", name)
        self.revoke_tokens(member)
        token = self._issue_token(member)
        self._event_log.record_event(Invited(member, by))
        return token

    def find_member(self, token: str) -> Member | None:
        stored = self._store.get_value(_get_token_key(token)) or ""
        member_id, _, generation = stored.partition(" ")
        is_current = generation == self._get_generation(member_id)
        return self._event_log.state.members.get(member_id) if is_current else None

    def revoke_tokens(self, member: Member) -> None:
        self._store.set_value(f"era:{member.id}", secrets.token_hex(6))

    def _issue_token(self, member: Member) -> str:
        token = secrets.token_urlsafe(24)
        self._store.set_value(
            _get_token_key(token), f"{member.id} {self._get_generation(member.id)}"
        )
        return token

    def _get_generation(self, member_id: str) -> str:
        """A revocation starts a new generation, which invalidates the earlier tokens."""
        return self._store.get_value(f"era:{member_id}") or "first"


def _get_token_key(token: str) -> str:
    return "link:" + hashlib.sha256(token.encode(errors="replace")).hexdigest()
