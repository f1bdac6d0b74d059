"""Selects the backend for a sandbox. The rest of the package imports no backend."""

from codriver.sandbox.backends.podman.backend import (
    PodmanBackend,
    list_persistent_sandboxes,
    remove_persistent_sandbox,
)
from codriver.sandbox.backends.protocol import SandboxBackend
from codriver.sandbox.protocol import SandboxSpec

__all__ = ["create_backend", "list_persistent_sandboxes", "remove_persistent_sandbox"]


def create_backend(spec: SandboxSpec) -> SandboxBackend:
    return PodmanBackend(spec)
