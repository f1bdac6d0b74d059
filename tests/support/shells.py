"""Fixtures and helpers for tests of the shared shell."""

import asyncio

import pytest

from tests.support.waiting import wait_until


@pytest.fixture
async def clean_sandbox(shared_sandbox):
    """The module's sandbox, with a new shell, no other process and an empty /workspace."""
    await shared_sandbox.terminal.release_control()
    await shared_sandbox.run(r"\builtin kill -9 -1 $$")
    await shared_sandbox.exec("find /workspace -mindepth 1 -delete")
    await shared_sandbox.run("cd /workspace; unset OLDPWD")
    return shared_sandbox


@pytest.fixture
def screen(clean_sandbox):
    """The bytes that the terminal shows during the test."""
    output = bytearray()
    remove_watcher = clean_sandbox.terminal.add_watcher(output.extend)
    clean_sandbox.terminal.show_prompt()
    yield output
    remove_watcher()


async def start_and_wait_for_output(sandbox, command, **options):
    """Returns the task that runs `command`, once it has printed a line."""
    chunks = []
    task = asyncio.create_task(sandbox.run(command, on_output=chunks.append, **options))
    await wait_until(lambda: chunks, f"output from {command!r}")
    return task
