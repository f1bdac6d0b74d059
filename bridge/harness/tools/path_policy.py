"""The paths that the file tools may use. This guides the model; the container is the boundary."""

from pathlib import PurePosixPath

from codriver.bridge.harness.tools.base import CallRefused, ToolContext
from codriver.prompts import render_prompt
from codriver.sandbox.protocol import WORKSPACE, FileError, TaskSandbox

PROTECTED_DIRECTORIES = ("~/.ssh", "~/.gnupg")


async def find_protected_directory(sandbox: TaskSandbox, resolved_path: str) -> str | None:
    """Returns the protected directory that contains `resolved_path`. Raises FileError."""
    directories = [await sandbox.resolve_path(name) for name in PROTECTED_DIRECTORIES]
    return next(filter(PurePosixPath(resolved_path).is_relative_to, directories), None)


async def resolve_allowed_path(context: ToolContext, name: str, *, is_write: bool) -> str:
    """Returns `name` as an absolute path without symlinks, or raises CallRefused."""
    resolve_path = context.sandbox.resolve_path
    try:
        path, home = await resolve_path(name), await resolve_path("~")
        protected = await find_protected_directory(context.sandbox, path)
    except FileError as error:
        raise CallRefused(str(error)) from None
    is_inside = PurePosixPath(path).is_relative_to
    if protected:
        raise CallRefused(render_prompt("tools.denied_closed", path=path, folder=protected))
    allowed = [WORKSPACE, "/tmp", home]
    if is_write and not any(map(is_inside, allowed)):
        raise CallRefused(render_prompt("tools.denied_write", path=path, allowed=allowed))
    if (approved := context.approved_target) and path != approved:
        message = render_prompt("tools.denied_moved", path=name, now=path, approved=approved)
        raise CallRefused(message)
    return path
