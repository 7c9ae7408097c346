"""How long it takes a group to fetch a token's keys and values."""

import statistics
from collections import deque

_MIN_TOKENS = 256  # a shorter fetch says little
# A group that seems slow is given nothing to fetch, so it could never show otherwise.
_TRUSTED_S = 120.0


class Pace:
    def __init__(self, assumed_token_s: float) -> None:
        self._assumed_token_s = assumed_token_s
        self._seen: deque[tuple[float, float]] = deque(maxlen=5)

    def add(self, num_tokens: int, seconds: float, now: float) -> None:
        if num_tokens >= _MIN_TOKENS:
            self._seen.append((now, seconds / num_tokens))

    def estimate_token_s(self, now: float) -> float:
        while self._seen and self._seen[0][0] < now - _TRUSTED_S:
            self._seen.popleft()
        return statistics.median(each for _, each in self._seen) if self._seen else self._assumed_token_s
