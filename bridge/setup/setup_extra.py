"""Installs the `setup` extra, which only the Ollama download and the model conversion need."""

import importlib
import shlex
from importlib.util import find_spec

from codriver.bridge.setup.steps import run_command
from codriver.errors import ServiceError
from codriver.extras import build_install_command

MODULES = ("gguf", "huggingface_hub", "numpy", "rattler")


def describe_extra() -> str:
    """Return a suffix for the plan of a step that installs the extra."""
    return "" if _is_installed() else " (first, pip installs the `setup` extra: about 45 MB)"


async def install_extra(job: str) -> None:
    if _is_installed():
        return
    command = build_install_command("setup")
    try:
        await run_command(job, command)
    except ServiceError as error:
        raise ServiceError(f"{error}\n    to retry, run: {shlex.join(command)}") from None
    importlib.invalidate_caches()


def _is_installed() -> bool:
    return all(map(find_spec, MODULES))
