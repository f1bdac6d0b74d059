"""The one polling helper for tests."""

import asyncio
import inspect
import time

DEFAULT_TIMEOUT = 60
POLL_INTERVAL = 0.02


async def wait_until(condition, description="the condition", timeout=DEFAULT_TIMEOUT):
    """Returns the first truthy result of `condition()`, which may be a coroutine function.

    `description` may be a function, which is called on timeout to report the last state.
    """
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        if time.monotonic() > deadline:
            expected = description() if callable(description) else description
            raise TimeoutError(f"timed out after {timeout} s waiting for {expected}")
        await asyncio.sleep(POLL_INTERVAL)
