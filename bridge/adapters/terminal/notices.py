"""What a command prints on standard error when it has started a sandbox."""

from codriver.bridge.adapters.terminal.console import Console
from codriver.sandbox.scope import format_scope
from codriver.sandbox.session import AsyncSandbox


def print_notice(text: str) -> None:
    Console(stderr=True).print_text(f"codriver: {text}")


def print_scope(scope: list[str], notes: list[str]) -> None:
    """Print nothing for a sandbox with no network."""
    for line in (*format_scope(scope).splitlines(), *notes) if scope else ():
        print_notice(line)


def print_start_notices(sandbox: AsyncSandbox) -> None:
    print_scope(list(sandbox.network.scope), sandbox.network.get_notes())
    if sandbox.workspace_recreated:
        print_notice(
            f"the volume of sandbox {sandbox.spec.name} was missing, so /workspace is empty"
        )
    elif sandbox.recreated:
        print_notice(
            f"the container of sandbox {sandbox.spec.name} was missing, "
            "so its files outside /workspace are gone"
        )
