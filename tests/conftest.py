import os

import pytest

from codriver import defaults
from codriver.bridge import config
from tests.support.process import remove_persistent_sandboxes

IMAGE = os.environ.get("CODRIVER_IMAGE", defaults.IMAGE)


@pytest.fixture(scope="session")
def image():
    return IMAGE


@pytest.fixture
def model():
    from tests.support.scripted import ScriptedModel

    with ScriptedModel([]) as scripted:
        yield scripted


@pytest.fixture
def settings(tmp_path):
    settings = config.Settings(home=tmp_path / "home", image=IMAGE)
    yield settings
    remove_persistent_sandboxes(settings.home)


@pytest.fixture
async def sandbox(settings):
    from codriver.sandbox.session import AsyncSandbox

    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
async def shared_sandbox(tmp_path_factory):
    from codriver.sandbox.session import AsyncSandbox

    settings = config.Settings(home=tmp_path_factory.mktemp("home"), image=IMAGE)
    async with AsyncSandbox(settings.build_sandbox_spec()) as sandbox:
        yield sandbox


@pytest.fixture
def room_settings(settings, model):
    from msgspec.structs import replace

    return replace(settings, model="scripted", model_url=model.url)


@pytest.fixture
async def room(room_settings):
    from codriver.bridge.room.room import Room

    async with Room.open(room_settings, "main") as opened:
        yield opened
