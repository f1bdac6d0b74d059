"""Fixtures for one served room per test module, which is reset after each test."""

import pytest

from tests.support.process import remove_persistent_sandboxes
from tests.support.room import try_message
from tests.support.scripted import ScriptedModel
from tests.support.web import serve_room


@pytest.fixture(scope="module")
def model():
    with ScriptedModel([]) as scripted:
        yield scripted


@pytest.fixture(scope="module")
async def module_room(request, tmp_path_factory, model, image):
    """A module's `SETTINGS` dict overrides the room's settings."""
    home = tmp_path_factory.mktemp("home")
    try:
        async with serve_room(
            home, model, image, **getattr(request.module, "SETTINGS", {})
        ) as room:
            yield room
    finally:
        remove_persistent_sandboxes(home)


@pytest.fixture
async def room(module_room, model):
    yield module_room
    for line in ("/release", "/revoke ai"):
        await try_message(module_room, line)
    await module_room.wait_until_idle()
    module_room.members._buckets.clear()
    model.replies.clear()
