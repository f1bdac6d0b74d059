"""Maps names to logins. hack-house labels messages with names, which need not be unique."""

import logging
import secrets
from collections import Counter
from contextlib import ExitStack

from codriver.bridge.room.events import Member
from codriver.bridge.room.room import Room

logger = logging.getLogger(__name__)

ID_PREFIX = "hackhouse:"


class Roster:
    """A member is one login. The first login with the owner's name is the owner.

    Anyone who knows the password can take that name once it is free, so a later login has to
    give a code from the operator's terminal. A new room key, which a restart or a kick brings,
    ends every login, and the first counts again.
    """

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._owner_login: str | None = None
        self._key = b""
        self._claim_code: str | None = None
        # One login can open several sockets, each under another name.
        self._names: dict[str, set[str]] = {}
        self._socket_counts: Counter[str] = Counter()
        self._present: dict[str, tuple[Member, ExitStack]] = {}

    def start_session(self, room: Room, key: bytes, users: list[dict[str, str]]) -> None:
        self._room = room
        if key != self._key:
            self._key, self._owner_login = key, None
        self._names = {user["user_id"]: {user["username"]} for user in users}
        self._socket_counts.clear()
        for member in list(room.state.members.values()):
            if (
                member.id.startswith(ID_PREFIX)
                and member.id.removeprefix(ID_PREFIX) not in self._names
            ):
                room.remove_member(member)
        self._sync_members()

    def end_session(self) -> None:
        while self._present:
            self._present.popitem()[1][1].close()

    def add_login(self, login: str, name: str) -> None:
        self._names.setdefault(login, set()).add(name)
        self._socket_counts[login] += 1
        self._sync_members()

    def remove_login(self, login: str) -> None:
        self._socket_counts[login] -= 1
        if self._socket_counts[login] > 0:
            return
        del self._socket_counts[login]
        self._names.pop(login, None)
        if presence := self._present.pop(login, None):
            presence[1].close()
            self._room.remove_member(presence[0])
        self._sync_members()

    def __len__(self) -> int:
        return len(self._names)

    def get_names(self) -> set[str]:
        return set().union(*self._names.values())

    def get_member(self, name: str) -> Member:
        if login := self._find_unique_login(name):
            return Member(ID_PREFIX + login, name, login == self._owner_login)
        return Member(f"{ID_PREFIX}~{name}", f"{name} (name in doubt)", verified=False)

    def get_granted_members(self) -> dict[str, Member]:
        return {m.name: m for m, _ in self._present.values() if self._room.is_granted(m)}

    def must_claim(self, name: str) -> bool:
        return name == self._owner and self._find_unique_login(name) not in (
            None,
            self._owner_login,
        )

    def claim_ownership(self, name: str, code: str) -> bool:
        if not (
            self._claim_code and secrets.compare_digest(code.encode(), self._claim_code.encode())
        ):
            return False
        # Every member has now seen the code, so it is invalid whoever sent it.
        self._claim_code = None
        if is_owner := self.must_claim(name):
            self._owner_login = self._find_unique_login(name)
        self._sync_members()
        return is_owner

    def _find_unique_login(self, name: str) -> str | None:
        logins = [login for login, names in self._names.items() if name in names]
        return logins[0] if len(logins) == 1 and len(self._names[logins[0]]) == 1 else None

    def _sync_members(self) -> None:
        self._owner_login = self._owner_login or self._find_unique_login(self._owner)
        if self.must_claim(self._owner) and not self._claim_code:
            self._claim_code = secrets.token_hex(6)
            logger.warning(
                "hack-house: if the new %s is you, say: !claim %s", self._owner, self._claim_code
            )
        for name in self.get_names():
            if login := self._find_unique_login(name):
                member, stack = self.get_member(name), ExitStack()
                self._room.add_member(member)
                stack.enter_context(self._room.track_presence(member))
                if login in self._present:
                    self._present[login][1].close()
                self._present[login] = member, stack
