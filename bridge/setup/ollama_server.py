"""Installs and starts the managed Ollama server, which is used if no other is listening."""

import asyncio
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import platformdirs

from codriver.bridge.config import Settings
from codriver.bridge.models.server_address import is_loopback, resolve_server_url
from codriver.errors import ServiceError

VERSION = "0.24"
START_TIMEOUT_SECONDS = 60


def get_data_directory() -> Path:
    """Not under --home: every home shares one server and its models."""
    return platformdirs.user_data_path("codriver") / "ollama"


def can_manage_server(settings: Settings) -> bool:
    if settings.model_url:
        return False
    address = urlsplit(resolve_server_url())
    return address.scheme == "http" and not address.path and is_loopback(address.hostname or "")


def is_listening() -> bool:
    address = urlsplit(resolve_server_url())
    try:
        socket.create_connection((address.hostname, address.port or 80), timeout=5).close()
    except OSError:
        return False
    return True


async def ensure_running(settings: Settings) -> None:
    """Start the managed server, if it is installed and no other is configured or listening."""
    directory = get_data_directory()
    if not ((directory / "installed").exists() and can_manage_server(settings)) or is_listening():
        return
    with (directory / "installed").open() as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if is_listening():  # Another process started it first.
            return
        process, deadline = _start_server(directory), time.monotonic() + START_TIMEOUT_SECONDS
        (directory / "pid").write_text(f"{process.pid}\n")
        while not is_listening():
            if process.poll() is not None or time.monotonic() > deadline:
                process.kill()
                raise ServiceError(f"Ollama did not start; see {directory / 'log'}")
            await asyncio.sleep(0.02)


def has_gpu() -> bool:
    """Detect an NVIDIA GPU, the only kind with its own conda-forge build. Works in WSL2 too."""
    tool = shutil.which("nvidia-smi")
    return bool(tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout)


async def install_ollama(gpu: bool) -> bool:
    """Return whether the installed build uses the GPU."""
    import rattler
    from rattler.exceptions import SolverError

    directory = get_data_directory()
    spec = f"ollama {VERSION}.* {'cuda*' if gpu else 'cpu*' if sys.platform == 'linux' else '*'}"
    try:
        with TemporaryDirectory(dir=directory) as cache:
            records = await rattler.solve(
                ["conda-forge"],
                [spec],
                gateway=rattler.Gateway(Path(cache)),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, directory / "program", Path(cache), show_progress=False)
    except Exception as error:  # rattler's errors share no base class.
        if gpu and isinstance(error, SolverError):
            return await install_ollama(gpu=False)
        raise ServiceError(
            f"cannot get Ollama from conda-forge ({error}); "
            "install Ollama yourself, or name a server with --model-url"
        ) from None
    (directory / "installed").write_text(spec + "\n")
    return gpu


def _start_server(directory: Path) -> subprocess.Popen[bytes]:
    inherited = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
    overrides = {
        # resolve_server_url has turned an OLLAMA_HOST of 0.0.0.0 into loopback.
        "OLLAMA_HOST": resolve_server_url(),
        "OLLAMA_MODELS": str(directory / "models"),
        "OLLAMA_NO_CLOUD": "1",
        "HOME": str(directory),
    }
    try:
        with (directory / "log").open("wb") as log:
            return subprocess.Popen(
                [directory / "program/bin/ollama", "serve"],
                env=inherited | overrides,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    except OSError as error:
        raise ServiceError(
            f"cannot start Ollama ({error.strerror}); "
            f"remove {directory / 'installed'} and run `codriver setup`"
        ) from None
