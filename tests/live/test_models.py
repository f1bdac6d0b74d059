"""The real Ollama and model that `codriver setup` installs. CODRIVER_MODEL names another."""

import asyncio

import pytest

from codriver.bridge import config
from codriver.bridge.models.factory import create_model
from codriver.bridge.models.protocol import ContextOverflow, Message, ModelError
from codriver.bridge.setup.ollama_server import ensure_running

COUNT = [Message("user", "Count from 1 to 500, with commas between the numbers.")]


@pytest.fixture(scope="module")
async def live():
    settings = config.load()
    await ensure_running(settings)
    model = create_model(settings.model, settings.model_url)
    await model.warm_up()
    yield model
    await model.close()


async def test_response_is_streamed_and_truncated_at_its_limit(live):
    chunks = []
    response = await live.generate_response(COUNT, max_tokens=12, on_text=chunks.append)
    assert len(chunks) > 1 and "".join(chunks) == response.text
    assert response.prompt_tokens > 10
    assert response.is_truncated or (await live.get_capabilities()).supports_thinking


async def test_a_command_is_written_with_single_spaces(live):
    message = Message("user", "Repeat this command exactly: mkdir -p a/b/c")
    assert "mkdir -p a/b/c" in (await live.generate_response([message], max_tokens=30)).text


async def test_an_overflow_is_refused_and_not_truncated(live):
    filler = "1 " * (await live.get_capabilities()).context_tokens
    with pytest.raises(ContextOverflow):
        await live.generate_response([Message("user", filler), Message("assistant", "ok"), *COUNT])


async def test_cancelling_frees_the_server(live):
    is_streaming = asyncio.Event()
    request = asyncio.create_task(
        live.generate_response(COUNT, on_text=lambda _: is_streaming.set())
    )
    await is_streaming.wait()
    request.cancel()
    assert (await live.generate_response(COUNT, stop=[",", "\n"], max_tokens=3)).text
    assert request.cancelled()


async def test_an_unknown_model_lists_the_known_ones(live):
    other = create_model("no-such-model", live.http_client.url)
    with pytest.raises(ModelError, match="no model 'no-such-model'; give --model one of"):
        await other.get_capabilities()
    await other.close()


async def test_the_server_returns_a_log_probability(live):
    response = await live.generate_response(COUNT, max_tokens=3, with_log_probability=True)
    assert response.log_probability < 0
