"""Roles and permission checks. They depend on authenticated ids, never on display names."""

from typing import Literal

from codriver.bridge.room.events import Member
from codriver.bridge.room.state import RoomState
from codriver.errors import CodriverError

Role = Literal["anyone", "granted", "owner"]

# The user who runs the server, at its terminal or through the link that it prints.
OWNER = Member("local:owner", "owner", owner=True)


class RefusedError(CodriverError):
    """The room refuses an operation. Only the requester sees the message."""


class BusyError(RefusedError):
    """A temporary refusal: the operation may succeed on a retry."""


def has_permission(state: RoomState, member: Member, role: Role) -> bool:
    if role == "anyone":
        return True
    return member.verified and (member.owner or (role == "granted" and member.id in state.granted))


def require_permission(state: RoomState, member: Member, role: Role, action: str) -> None:
    if not has_permission(state, member, role):
        allowed = "the owner" if role == "owner" else "the owner and granted members"
        raise RefusedError(f"Refused: only {allowed} may {action}.")
