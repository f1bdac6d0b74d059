"""Runs coroutines concurrently until the first one completes."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def run_until_first_completes(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Cancel the remaining coroutines, and propagate the first one's exception."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
