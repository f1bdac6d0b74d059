"""Model clients for tests, and a request to send with them."""

import pytest

from codriver.bridge.models import api_keys, retries
from codriver.bridge.models.factory import create_model
from codriver.bridge.models.protocol import Message, ToolDefinition

MESSAGES = [Message("user", "go")]
TOOLS = [
    ToolDefinition("run_shell", "Runs a command.", {"required": ["command"]}),
    ToolDefinition("write_file", "Writes a file.", {"required": ["path", "content"]}),
    ToolDefinition("read_file", "Reads a file.", {"required": ["path"]}),
]


@pytest.fixture
async def open_client(monkeypatch):
    """`create_model`, with no settings from the environment.

    Retries do not wait: their delays are appended to `open_client.retry_delays`.
    """

    async def record_delay(seconds):
        create_client.retry_delays.append(seconds)

    monkeypatch.setattr(retries, "sleep", record_delay)
    variables = [*api_keys.KEY_VARIABLES_BY_HOST.values(), *api_keys.URL_VARIABLES.values()]
    for variable in ("CODRIVER_API_KEY", "OLLAMA_HOST", *variables):
        monkeypatch.delenv(variable, raising=False)
    clients = []

    def create_client(*args, **options):
        clients.append(create_model(*args, **options))
        return clients[-1]

    create_client.retry_delays = []
    yield create_client
    for client in clients:
        await client.close()
