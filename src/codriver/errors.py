"""Errors that a user can act on. Each message names the cause and a remediation."""


class CodriverError(Exception):
    exit_status = 1


class UsageError(CodriverError, ValueError):
    """A wrong option, setting, file or request."""

    exit_status = 2


class ServiceError(CodriverError):
    """Something that codriver depends on has failed: podman, the model server, the disk."""

    exit_status = 3
