"""hack-house's client never sends `/grant` or `/revoke`. It sends its whole ACL of drivers."""

from collections.abc import Awaitable, Iterator
from functools import partial

from codriver.bridge.adapters.hackhouse.roster import Roster
from codriver.bridge.room.commands import CommandResponse, handle_command, run_operation
from codriver.bridge.room.events import Member
from codriver.bridge.room.room import Room


class AclTracker:
    """Derives room operations from the difference between the owner's ACL and the room's grants.

    Others can add a name to that ACL: the client accepts an ACL from anyone, and its `/grant ai`
    adds whoever has claimed to be an AI. The owner has to grant such a name in the chat.
    """

    def __init__(self, room: Room, roster: Roster, nick: str) -> None:
        self._room, self._roster = room, roster
        # `/grant ai` may add either name, and `/revoke` removes only one.
        self._own_names = {"ai", nick}
        self._untrusted_names: set[str] = set()

    def get_drivers(self) -> set[str]:
        ai_names = set() if self._room.state.ai == "off" else self._own_names
        return self._roster.get_granted_members().keys() | ai_names

    def record_forged_acl(self, drivers: set[str]) -> None:
        self._untrusted_names |= drivers

    def record_agent(self, name: str) -> None:
        self._untrusted_names |= {name} - self._own_names

    def find_untrusted_names(self, drivers: set[str]) -> set[str]:
        added = drivers - self.get_drivers()
        # One `/grant` names one member, so any that come with the AI are other agents.
        other_agents = added - self._own_names if added & self._own_names else set()
        return added & self._untrusted_names | other_agents

    def plan_operations(
        self, by: Member, drivers: set[str]
    ) -> Iterator[Awaitable[CommandResponse | None]]:
        room, granted = self._room, self._roster.get_granted_members()
        added = drivers - self.get_drivers() - self.find_untrusted_names(drivers)
        # A dropped revocation would leave a grant that the owner's client no longer shows.
        run = partial(run_operation, room, by, rate_limited=False)
        if room.state.ai != "off" and self._own_names - drivers:
            yield run(partial(room.set_ai_mode, by, "off"))
        for name in granted.keys() - drivers:
            if not granted[name].owner:
                yield run(partial(room.set_granted, by, granted[name], False))
        if added & self._own_names:
            yield run(partial(room.set_ai_mode, by, "auto"))
            room.warm_model()
        for name in added - self._own_names:
            if name in self._roster.get_names():
                yield run(partial(room.set_granted, by, self._roster.get_member(name), True))
            else:
                # The client lists whatever followed `/grant`, such as `ai ask` or `ai TASK`.
                yield handle_command(room, by, "grant", name)
