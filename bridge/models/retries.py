"""Retries a request after a transient error."""

from asyncio import sleep
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TypeVar

from codriver.bridge.models.http_client import ServerUnavailable, TransientError

INVALID_RESPONSE_DELAYS_SECONDS = (0.2, 1.0)
# Rate limits are counted per minute, so the sum spans two of their windows.
UNAVAILABLE_DELAYS_SECONDS = (1, 2, 4, 8, 15, 30, 60)
MAX_RETRY_AFTER_SECONDS = 120

T = TypeVar("T")


async def call_with_retries(operation: Callable[[int], Awaitable[T]]) -> T:
    """`operation` receives the number of invalid responses so far."""
    invalid_count, unavailable_counts = 0, count()
    while True:
        try:
            return await operation(invalid_count)
        except ServerUnavailable as error:
            index = next(unavailable_counts)
            is_last = index == len(UNAVAILABLE_DELAYS_SECONDS)
            if is_last or error.retry_after_seconds > MAX_RETRY_AFTER_SECONDS:
                raise
            await sleep(max(UNAVAILABLE_DELAYS_SECONDS[index], error.retry_after_seconds))
        except TransientError:
            if invalid_count == len(INVALID_RESPONSE_DELAYS_SECONDS):
                raise
            await sleep(INVALID_RESPONSE_DELAYS_SECONDS[invalid_count])
            invalid_count += 1
