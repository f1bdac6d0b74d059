"""Checks the model server and its model, and installs them."""

import asyncio
import hashlib
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import Struct

from codriver.bridge.config import Settings
from codriver.bridge.models.base_model import BaseModel
from codriver.bridge.models.factory import create_model
from codriver.bridge.models.http_client import Body, HttpClient, RequestRejected, iter_lines
from codriver.bridge.models.ollama import DEFAULT_MODEL, OllamaModel
from codriver.bridge.models.protocol import ModelError
from codriver.bridge.models.server_address import resolve_server_url
from codriver.bridge.setup import ollama_server
from codriver.bridge.setup.offline_models import OFFLINE_MODELS, SMOLLM3, OfflineModel
from codriver.bridge.setup.setup_extra import describe_extra, install_extra
from codriver.bridge.setup.steps import CheckResult, progress, require_free_space, run_command
from codriver.errors import ServiceError

CONVERTER_MODULE = "codriver.bridge.setup.smollm_converter"


class _ProgressUpdate(Struct):
    status: str = ""
    total: int = 0
    completed: int = 0


async def check_server(settings: Settings) -> CheckResult:
    await ollama_server.ensure_running(settings)
    if ollama_server.can_manage_server(settings) and not ollama_server.is_listening():
        build = "for the GPU (about 1 GB)" if ollama_server.has_gpu() else "(24 MB)"
        version, directory = ollama_server.VERSION, ollama_server.get_data_directory()
        return CheckResult(
            f"no server is listening at {resolve_server_url()}",
            plan=f"install and start Ollama {version} {build} in {directory}{describe_extra()}",
        )
    async with _connect_to_server(settings) as model:
        if settings.model_url:
            # This probes the server's API. A missing model is reported by `check_model`.
            with suppress(ModelError):
                await model.get_capabilities()
        client = model.delegate or model
        if isinstance(client, OllamaModel):
            kind = "Ollama"
            await client.list_local_models()
        else:
            kind = f"{'Anthropic' if client.api_name == 'anthropic' else 'OpenAI'}-compatible"
            await client.get_capabilities()
        return CheckResult(f"{kind}, at {client.http_client.display_url}", ok=True)


async def install_server(settings: Settings) -> None:
    await install_extra("server")
    gpu = ollama_server.has_gpu()
    if await ollama_server.install_ollama(gpu) != gpu:
        progress.print_message("No build of Ollama fits this GPU's driver, so it will use the CPU.")


async def check_model(settings: Settings) -> CheckResult:
    async with _connect_to_server(settings) as model:
        try:
            capabilities = await model.get_capabilities()
        except ModelError:
            if isinstance(model.delegate or model, OllamaModel):
                return plan_model(settings)
            raise
    chosen_by_user = settings.model or settings.model_url
    if not chosen_by_user and model.name not in (DEFAULT_MODEL, *OFFLINE_MODELS):
        return plan_model(settings)
    protocol = "native" if capabilities.supports_tools else "text"
    text = f"{model.name}, with {protocol} calls and {capabilities.context_tokens} context tokens"
    if model.name in OFFLINE_MODELS:
        text += f". It is the weak fallback; `codriver setup --model {DEFAULT_MODEL}` does better"
    return CheckResult(text, ok=True)


def plan_model(settings: Settings) -> CheckResult:
    offline_model = OFFLINE_MODELS.get(settings.model or "", SMOLLM3)
    fallback = (
        f"import {offline_model.repository} from Hugging Face ({offline_model.download_gigabytes} "
        f"GB, of which {offline_model.installed_gigabytes} GB stays){describe_extra()}"
    )
    if settings.model in OFFLINE_MODELS:
        plan = fallback
    elif settings.model:
        size = "3.4 GB" if settings.model == DEFAULT_MODEL else "size not known yet"
        plan = f"pull {settings.model} from Ollama's library ({size})"
    else:
        plan = f"pull {DEFAULT_MODEL} from Ollama's library (3.4 GB); failing that, {fallback}"
    return CheckResult(f"{settings.model or 'the default model'} is not installed", plan=plan)


async def install_model(settings: Settings) -> None:
    async with _connect_to_server(settings) as model:
        if settings.model in OFFLINE_MODELS:
            await _import_model(model.http_client, OFFLINE_MODELS[settings.model])
            return
        name = settings.model or DEFAULT_MODEL
        try:
            await _stream_progress(model.http_client, "api/pull", {"model": name})
        except ModelError as error:
            cause = str(error).rpartition("; ")[0]  # Drop the remediation, which is for chat.
            if settings.model:
                raise ServiceError(
                    f"cannot pull {name}: {cause}; check the name and the network"
                ) from None
            progress.print_message(f"{name} is unavailable; using the weaker SmolLM3.\n    {cause}")
            await _import_model(model.http_client, SMOLLM3)


async def _import_model(client: HttpClient, model: OfflineModel) -> None:
    directory = ollama_server.get_data_directory() / "import" / Path(model.repository).name
    weights, converted = directory / "weights", directory / "model.gguf"
    directory.mkdir(parents=True, exist_ok=True)
    if not converted.exists():
        await install_extra("model")
        existing_bytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
        require_free_space(directory, model.import_gigabytes - existing_bytes / 1e9)
        partial = directory / "partial.gguf"
        command = [sys.executable, "-Pm", CONVERTER_MODULE, model.name, str(weights), str(partial)]
        # Without this variable there is no progress bar on a pipe.
        await run_command("model", command, {"TQDM_POSITION": "-1"})
        partial.rename(converted)
    shutil.rmtree(weights, ignore_errors=True)
    await upload_model(client, model, converted)
    shutil.rmtree(directory)


async def upload_model(client: HttpClient, model: OfflineModel, path: Path) -> None:
    with path.open("rb") as file:
        digest = (await asyncio.to_thread(hashlib.file_digest, file, "sha256")).hexdigest()
    blob = f"api/blobs/sha256:{digest}"
    try:  # Ollama closes the connection if the uploaded blob already exists.
        async with client.open_stream(blob, method="HEAD"):
            pass
    except RequestRejected:
        async with client.open_stream(blob, _read_chunks(path)):
            pass
    definition = {
        "model": model.name,
        "files": {"model.gguf": f"sha256:{digest}"},
        "template": model.template,
        "quantize": model.quantization,
        "parameters": {"stop": ["<|im_start|>", "<|im_end|>"]},
    }
    await _stream_progress(client, "api/create", definition)


async def _read_chunks(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            progress.update_job("model", f"uploaded {file.tell() / 1e9:.1f} GB")
            yield chunk


async def _stream_progress(client: HttpClient, path: str, body: Body) -> None:
    """A download may take hours, so only the read timeout applies."""
    update = _ProgressUpdate()
    try:
        async with client.open_stream(path, body, has_deadline=False) as response:
            async for line in iter_lines(response.aiter_bytes()):
                update = client.decode_json(line, _ProgressUpdate)
                amount = f"{update.completed / 1e9:.1f} of {update.total / 1e9:.1f} GB, "
                progress.update_job("model", amount * bool(update.total) + update.status)
    finally:
        progress.finish_job("model")
    if update.status != "success":
        raise client.build_protocol_error("stopped before the model was complete")


@asynccontextmanager
async def _connect_to_server(settings: Settings) -> AsyncIterator[BaseModel]:
    model = create_model(
        settings.model, settings.model_url, settings.context, api=settings.model_api
    )
    try:
        yield model
    finally:
        await model.close()
