"""Creates the model client for a URL."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from codriver import defaults
from codriver.bridge.models import anthropic, api_keys
from codriver.bridge.models.anthropic import AnthropicModel
from codriver.bridge.models.base_model import BaseModel
from codriver.bridge.models.http_client import HttpClient, RequestRejected, TransientError
from codriver.bridge.models.ollama import OllamaModel
from codriver.bridge.models.openai import OpenAIModel
from codriver.bridge.models.openai_catalog import list_models
from codriver.bridge.models.openai_responses import OpenAIResponsesModel
from codriver.bridge.models.protocol import ModelCapabilities
from codriver.bridge.models.server_address import resolve_server_url, split_endpoint
from codriver.errors import UsageError

MIN_CONTEXT_TOKENS = 512
MODEL_CLASSES: dict[str, type[BaseModel]] = {
    model_class.api_name: model_class
    for model_class in (OllamaModel, OpenAIModel, OpenAIResponsesModel, AnthropicModel)
}
# Path segments such as v1, v4 and v1beta.
COMPATIBLE_SEGMENT = re.compile(r"v\d\w*|openai")


class UnidentifiedModel(OllamaModel):
    """For a URL that names no API: Ollama's if the server has it, else chat completions."""

    async def _fetch_capabilities(self) -> ModelCapabilities:
        try:
            return await super()._fetch_capabilities()
        except (RequestRejected, TransientError):
            for suffix in ("/v1", ""):
                client = self.http_client.derive_client(self.http_client.url + suffix)
                with suppress(RequestRejected, TransientError):
                    await list_models(client)
                    self.delegate = OpenAIModel(client, self.name, self._requested_context_tokens)
                    capabilities = await self.delegate.get_capabilities()
                    self.name = self.delegate.name
                    return capabilities
                await client.close()
            raise


def create_model(
    name: str | None,
    url: str | None,
    context_tokens: int | None = None,
    timeout: float = defaults.MODEL_TIMEOUT,
    api: str | None = None,
    key_variable: str = api_keys.DEFAULT_KEY_VARIABLE,
) -> BaseModel:
    """Perform no I/O. If `name` is None, `get_capabilities()` chooses the model."""
    if context_tokens is not None and context_tokens < MIN_CONTEXT_TOKENS:
        raise UsageError(f"context is {context_tokens}; give {MIN_CONTEXT_TOKENS} tokens or more")
    if api is not None and api not in MODEL_CLASSES:
        raise UsageError(f"model_api is {api!r}; give one of {', '.join(MODEL_CLASSES)}")
    base_url, endpoint_api = split_endpoint(resolve_server_url(url))
    query = urlsplit(url or "").query.strip().strip("\"'")
    api = api or endpoint_api
    default_class = UnidentifiedModel if url else OllamaModel
    model_class = MODEL_CLASSES.get(api or _infer_api(base_url, query), default_class)
    has_version = endpoint_api or base_url.endswith("/v1")
    is_bare_host = not (urlsplit(base_url).path or issubclass(model_class, OllamaModel))
    if not has_version and (is_bare_host or model_class is AnthropicModel):
        base_url += "/v1"
    key_variable = api_keys.select_key_variable(base_url, key_variable)
    # A key goes only to a server that the user named, never to the default one.
    key = api_keys.read_api_key(key_variable) if url else None
    client = HttpClient(
        base_url,
        key,
        timeout,
        query=query,
        headers=_build_headers(model_class, query, key),
        key_variable=key_variable,
    )
    model = model_class(client, name and name.strip(), context_tokens)
    if api and isinstance(model, OpenAIModel):
        model.may_use_responses_api = False
    return model


def _infer_api(base_url: str, query: str) -> str:
    """Return "" if the URL does not decide."""
    parts = urlsplit(base_url)
    segments = parts.path.lower().split("/")
    if parts.hostname == "api.anthropic.com" or "anthropic" in segments[-2:]:
        return AnthropicModel.api_name
    if parts.hostname == "api.openai.com":
        return OpenAIResponsesModel.api_name
    is_provider = parts.hostname in api_keys.KEY_VARIABLES_BY_HOST
    if is_provider or query or COMPATIBLE_SEGMENT.fullmatch(segments[-1]):
        return OpenAIModel.api_name
    return ""


def _build_headers(model_class: type[BaseModel], query: str, key: str | None) -> dict[str, str]:
    if model_class is AnthropicModel:
        return {"anthropic-version": anthropic.API_VERSION} | ({"x-api-key": key} if key else {})
    if not key:
        return {}
    # Azure's versioned API reads a bearer token as a Microsoft Entra token.
    return {"api-key": key} if "api-version=" in query else {"authorization": f"Bearer {key}"}
