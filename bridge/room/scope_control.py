"""A room's initial network scope, and the owner's changes to it."""

import asyncio
from collections.abc import Sequence

from codriver.bridge.room.event_log import EventLog
from codriver.bridge.room.events import Member, ScopeChanged
from codriver.bridge.room.permissions import RefusedError
from codriver.bridge.room.state import RoomState
from codriver.sandbox.scope import normalise_targets
from codriver.sandbox.scope.spelling import check_resolution, check_spelling
from codriver.sandbox.scope.targets import get_exclusions
from codriver.sandbox.session import AsyncSandbox


def compute_initial_scope(state: RoomState, allow: list[str]) -> list[str]:
    """Apply the changes in the settings' `allow` since the last start to the stored scope.

    The settings can add an exclusion and never withdraw one: only `remove_targets` does that.
    """
    configured = state.opened.allow if state.opened else []
    previous = set(configured) - set(get_exclusions(configured))
    withdrawn = previous - set(allow)
    retained = [target for target in state.scope if target not in withdrawn]
    return list(dict.fromkeys(retained + [target for target in allow if target not in previous]))


class ScopeControl:
    def __init__(self, event_log: EventLog, sandbox: AsyncSandbox) -> None:
        self._event_log, self._state, self._sandbox = event_log, event_log.state, sandbox
        self._lock = asyncio.Lock()

    async def add_targets(self, by: Member, targets: list[str]) -> None:
        check_spelling(targets)
        await check_resolution(targets)
        async with self._lock:
            await self._apply_scope(by, normalise_targets(self._state.scope + targets))

    async def remove_targets(self, by: Member, targets: list[str]) -> None:
        targets = normalise_targets(targets)
        async with self._lock:
            scope = self._state.scope
            if missing := [target for target in targets if target not in scope]:
                raise RefusedError(
                    f"{missing[0]} is not an entry of the scope. "
                    f"To cut it out of a range: /scope add !{missing[0]}"
                )
            await self._apply_scope(
                by, [target for target in scope if target not in targets], targets
            )

    async def _apply_scope(self, by: Member, scope: list[str], removed: Sequence[str] = ()) -> None:
        try:
            await self._sandbox.network.set_scope(scope, removed=removed)
        finally:
            # Log the firewall's actual scope, also after a partial failure.
            if (actual := list(self._sandbox.network.scope)) != self._state.scope:
                self._event_log.record_event(ScopeChanged(by, actual))
