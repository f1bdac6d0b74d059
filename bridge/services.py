"""Opens the configured model, and starts the managed Ollama server if necessary."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from codriver.bridge.config import Settings
from codriver.bridge.models.factory import create_model
from codriver.bridge.models.protocol import Model
from codriver.bridge.setup.ollama_server import ensure_running
from codriver.errors import CodriverError


@asynccontextmanager
async def open_model(settings: Settings, *, is_required: bool = True) -> AsyncIterator[Model]:
    """Unless `is_required`, an unavailable model fails at its first request instead."""
    model = create_model(
        settings.model,
        settings.model_url,
        settings.context,
        settings.model_timeout,
        settings.model_api,
    )
    try:
        try:
            await ensure_running(settings)
            await model.get_capabilities()
        except CodriverError:
            if is_required:
                raise
        yield model
    finally:
        await model.close()
