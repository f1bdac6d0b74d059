"""Installation commands for the extras in pyproject.toml."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from codriver.errors import UsageError


def build_install_command(extra: str) -> list[str]:
    """Name the extra's requirements: `codriver[extra]` on PyPI would not be this project."""
    from importlib.metadata import requires  # Slow to import, and seldom needed.

    entries = (entry.partition("; ") for entry in requires("codriver") or ())
    requirements = [name for name, _, marker in entries if marker == f"extra == '{extra}'"]
    return [sys.executable, "-m", "pip", "install", *requirements]


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert an ImportError in the block to a UsageError with the installation command."""
    try:
        yield
    except ImportError as error:
        command = shlex.join(build_install_command(extra))
        raise UsageError(f"{extra} needs optional dependencies ({error}); run: {command}") from None
