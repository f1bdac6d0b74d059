"""Hand a model a task in a sandboxed terminal, and get a verdict that rests on evidence."""

from importlib import import_module
from typing import TYPE_CHECKING

from codriver.errors import CodriverError, ServiceError, UsageError

__all__ = [
    "AsyncSandbox",
    "CodriverError",
    "CommandResult",
    "FileError",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxLost",
    "ServiceError",
    "UsageError",
    "open_sandbox",
    "run_task",
    "run_task_async",
]

if TYPE_CHECKING:
    from codriver.bridge.api import Sandbox, open_sandbox, run_task, run_task_async
    from codriver.bridge.harness.result import Result
    from codriver.sandbox.protocol import CommandResult, FileError, SandboxError, SandboxLost
    from codriver.sandbox.session import AsyncSandbox
else:

    def __getattr__(name: str) -> object:
        """Imports lazily, because `codriver --help` imports this package too."""
        if name not in __all__:
            raise AttributeError(f"module 'codriver' has no attribute {name!r}")
        protocol = import_module("codriver.sandbox.protocol")
        return getattr(protocol, name, None) or getattr(import_module("codriver.bridge.api"), name)
