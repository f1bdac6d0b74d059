"""The open shells by terminal name, and the requests that address one of them."""

from __future__ import annotations

import asyncio
from typing import Any

from codriver.sandbox.agent import processes
from codriver.sandbox.agent.freezer import Freezer
from codriver.sandbox.agent.shell import Shell
from codriver.sandbox.rpc.server import Handler, IncomingRequest


class ShellRegistry:
    def __init__(self, freezer: Freezer) -> None:
        self.shells: dict[str, Shell] = {}
        # The content of hooks.bash.
        self.hooks = b""
        self._freezer = freezer

    async def open_shell(self, request: IncomingRequest, name: str, cwd: str) -> None:
        """Sends `request` the output between commands. Cancellation closes the shell."""
        # /dev has free space even when the disk is full.
        shell = Shell(
            f"/dev/.command{'' if name == 'main' else '-' + name}", request, self._freezer
        )
        shell.hooks, shell.cwd = self.hooks, cwd
        self.shells[name] = shell
        try:
            await asyncio.Event().wait()
        finally:
            del self.shells[name]
            await shell.close()

    def create_handler(self, method: Handler) -> Handler:
        """Returns a handler that calls `method` on the shell named by its first argument."""

        async def handle_request(request: IncomingRequest, name: str, *arguments: Any) -> Any:
            return await method(self.shells[name], request, *arguments)

        return handle_request

    def write_keys(self, request: IncomingRequest, name: str, prompt_number: int | None) -> None:
        if shell := self.shells.get(name):
            shell.write_keys(request, prompt_number)

    def resize_window(self, _: IncomingRequest, name: str, rows: int, columns: int) -> None:
        if shell := self.shells.get(name):
            shell.pty.resize_window(rows, columns)

    async def kill_jobs(self, _: IncomingRequest, command_ids: list[int]) -> None:
        spans = [pair for shell in self.shells.values() for pair in shell.spans]
        selected_ids = set(command_ids)
        await processes.kill_started([span for key, span in spans if key in selected_ids])

    def get_main_cwd(self) -> str:
        """The directory that relative paths start at."""
        return self.shells["main"].cwd if "main" in self.shells else "/workspace"

    def get_busy_shells(self) -> dict[int, str]:
        """The terminal name of each bash that runs a command for the host, by pid."""
        return {pid: name for name, it in self.shells.items() if (pid := it.get_command_pid())}
