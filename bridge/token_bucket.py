"""A token bucket rate limiter."""

import time


class TokenBucket:
    """Allows a burst of `capacity` tokens, then `tokens_per_second`."""

    def __init__(self, capacity: float, tokens_per_second: float) -> None:
        self._capacity, self._rate = capacity, tokens_per_second
        self._tokens, self._updated_at = capacity, time.monotonic()

    def reserve_tokens(self, count: int = 1) -> float:
        """Take `count` tokens, and return the seconds until the last one is available."""
        now = time.monotonic()
        refilled = self._tokens + (now - self._updated_at) * self._rate
        self._tokens, self._updated_at = min(refilled, self._capacity) - count, now
        return max(0, -self._tokens / self._rate)

    def try_take_token(self) -> bool:
        """Take one token only if it is available now."""
        if is_empty := self.reserve_tokens() > 0:
            self._tokens += 1
        return not is_empty
