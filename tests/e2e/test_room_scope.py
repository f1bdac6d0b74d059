"""A room's scope across restarts and typing errors, with a fake resolver."""

import pytest
from msgspec.structs import replace

from codriver.bridge.room.room import Room
from codriver.sandbox.scope import nftables
from tests.sandbox.network_fixture import (
    NEIGHBOUR,
    TARGET,
    collect_destinations,
    create_test_network,
    probe_endpoints,
)
from tests.support.room import try_message

ENDPOINTS = ((TARGET, 8000), (NEIGHBOUR, 8000))


@pytest.fixture(scope="module")
def network():
    with create_test_network() as created:
        yield created


async def send_command(room, line):
    """Returns the text of a refusal, or an empty string."""
    response = await try_message(room, line)
    return response.text if response and response.refused else ""


async def test_only_the_owner_removes_an_exclusion(network, room_settings, tmp_path, monkeypatch):
    scope_file = tmp_path / "scope.txt"
    scope_file.write_text(f"Out of scope:\n{NEIGHBOUR}\n")
    async with Room.open(replace(room_settings, scope_file=scope_file), "main") as room:
        assert not await send_command(room, "/scope add 10.77.0.0/24")
    async with Room.open(room_settings, "main") as room:
        assert await probe_endpoints(room.sandbox, *ENDPOINTS) == {(TARGET, 8000)}
        assert collect_destinations(network) == {(TARGET, 8000)}
        with monkeypatch.context() as patch:
            patch.setattr(nftables, "build_ruleset", lambda *_: "invalid rules")
            await send_command(room, f"/scope add {TARGET}")
        assert room.state.scope == [f"!{NEIGHBOUR}"]
    async with Room.open(replace(room_settings, allow=(NEIGHBOUR,)), "main") as room:
        assert not await probe_endpoints(room.sandbox, *ENDPOINTS)
        assert not await send_command(room, f"/scope remove !{NEIGHBOUR}")
    async with Room.open(replace(room_settings, allow=(NEIGHBOUR,)), "main") as room:
        assert await probe_endpoints(room.sandbox, *ENDPOINTS) == {(NEIGHBOUR, 8000)}


async def test_mistyped_or_unresolved_name_is_refused(network, room):
    # A search domain can make any word resolve.
    network.names |= dict.fromkeys(("and", "sauf", "interent", "app.test", "kali"), [TARGET])
    for targets, expected in {
        "192.0.2.7 and 192.0.2.8": "'and' looks like a word",
        "192.0.2.0/24 sauf 192.0.2.8": "'sauf' looks like a word",
        "interent": "typing error for 'internet'",
        "pakages": "typing error for 'packages'",
        "192.0.27x": "mistyped address",
        "!192.o.2.7x": "mistyped address",
        "app.test apq.test": "'apq.test' does not resolve",
        "!apq.test": "write +!apq.test",
    }.items():
        assert expected in await send_command(room, f"/scope add {targets}")
        assert room.state.scope == []
    for targets in ("app.test *.wild.test", "kali", "+apq.test +!old.test"):
        assert not await send_command(room, f"/scope add {targets}")
    assert room.state.scope == ["app.test", "*.wild.test", "kali", "apq.test", "!old.test"]
