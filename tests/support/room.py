"""Helpers for tests that use a `Room`."""

from codriver.bridge.room.commands import handle_message
from codriver.bridge.room.events import Member
from codriver.bridge.room.permissions import OWNER
from tests.support.waiting import wait_until

GUEST = Member("test:guest", "guest")


async def try_message(room, line, member=OWNER):
    """Return the response to `line`, which may be a refusal."""
    return await handle_message(room, member, line, rate_limited=False)


async def send_message(room, line, member=OWNER):
    response = await try_message(room, line, member)
    assert not (response and response.refused), response
    return response


async def expect_refusal(room, line, member=OWNER):
    response = await try_message(room, line, member)
    assert response and response.refused, line
    return response.text


def get_events(room, event_type):
    events = [entry.event for entry in room.read_history(None, 10_000)]
    return [event for event in events if isinstance(event, event_type)]


async def wait_for_event(room, event_type, count=1):
    """Return the `count`-th event of `event_type`, once it is logged."""
    events = await wait_until(
        lambda: get_events(room, event_type)[count - 1 :], f"{event_type.__name__} number {count}"
    )
    return events[0]


async def command_succeeds(room, command):
    return (await room.sandbox.exec(command)).exit_code == 0
