"""The real command, in a process of its own."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from codriver.bridge.config import Settings

COMMAND = str(Path(sys.executable).with_name("codriver"))


def build_environment(home, model=None, **overrides):
    """`model` is a ScriptedModel."""
    variables = {**os.environ, "CODRIVER_HOME": str(home), **overrides}
    if model:
        variables |= {"CODRIVER_MODEL": "scripted", "CODRIVER_MODEL_URL": model.url}
    return variables


def codriver(*args, home, model=None, input="", timeout=120, cwd=None, **variables):
    return subprocess.run(
        [COMMAND, *map(str, args)],
        env=build_environment(home, model, **variables),
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )


def remove_persistent_sandboxes(home):
    from codriver.sandbox.backends.registry import (
        list_persistent_sandboxes,
        remove_persistent_sandbox,
    )

    async def remove_all():
        settings = Settings(home=Path(home))
        for sandbox in await list_persistent_sandboxes(settings.build_sandbox_spec()):
            await remove_persistent_sandbox(settings.build_sandbox_spec(sandbox.name))

    if Path(home).exists():
        # The caller may be inside a running loop.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, remove_all()).result()
