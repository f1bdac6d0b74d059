"""The model list that servers for both of OpenAI's APIs provide."""

from msgspec import Struct

from codriver.bridge.models.base_model import BaseModel
from codriver.bridge.models.http_client import HttpClient, RequestRejected, TransientError
from codriver.bridge.models.protocol import ModelCapabilities


class _ModelMetadata(Struct):
    n_params: int | None = None


class ModelEntry(Struct):
    id: str
    owned_by: str | None = None
    # The context window, as vLLM, OpenRouter, Groq and Mistral name it.
    max_model_len: int | None = None
    context_length: int | None = None
    context_window: int | None = None
    max_context_length: int | None = None
    supported_parameters: list[str] | None = None
    meta: _ModelMetadata | None = None

    @property
    def max_tokens(self) -> int | None:
        return (
            self.max_model_len
            or self.context_length
            or self.context_window
            or self.max_context_length
        )

    def to_capabilities(self, context_tokens: int) -> ModelCapabilities:
        parameters = self.supported_parameters
        return ModelCapabilities(
            supports_tools=parameters is None or "tools" in parameters,
            supports_thinking="reasoning" in (parameters or ()),
            context_tokens=context_tokens,
            parameter_count=self.meta.n_params if self.meta else None,
        )


class _ModelList(Struct):
    data: list[ModelEntry]


async def list_models(client: HttpClient) -> list[ModelEntry]:
    return (await client.fetch_json("models", _ModelList)).data


async def find_model(model: BaseModel) -> ModelEntry:
    """A named model need not be listed: gateways have aliases, and some have no list."""
    try:
        entries = await list_models(model.http_client)
    except (RequestRejected, TransientError):
        if not model.name:
            raise
        entries = []
    for entry in entries:
        if entry.id in (model.name, f"{model.name}:latest"):
            return entry
    if len(entries) == 1 and (not model.name or entries[0].owned_by == "llamacpp"):
        return entries[0]
    if not model.name:
        raise model.build_missing_model_error([entry.id for entry in entries], "load one")
    return ModelEntry(model.name)
