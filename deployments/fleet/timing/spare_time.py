"""How much of an engine's time flex work may have, so that no tenant's first tokens slow by over a tenth.

A step cannot be interrupted. A request that arrives during one waits for half of it on average, so steps of
flex work that last `s`, for a share `d` of the time, delay a first token by `d * s / 2`. This holds that
below a share of what the quickest tenant usually waits anyway: by short steps, and by rests between them.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from functools import partial

DELAY_SHARE = 0.07  # short of a tenth, since the length of a step is only predicted

# Interactive traffic is over once it has paused for several times its longest recent pause.
_PAUSES_TO_END = 3
_MIN_END_S, _MAX_END_S = 5.0, 600.0
_MEMORY = 32  # requests
_MAX_REST_S = 5.0  # a group that takes no step counts as stalled

_Recent = partial(deque[float], maxlen=_MEMORY)


class SpareTime:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._waits_s: dict[str, deque[float]] = {}
        self._seen_at: dict[str, float] = {}  # the tenant that was seen longest ago comes first
        self._pauses_s = _Recent()
        self._last_at = -math.inf
        self._terms: tuple[float, float] | None = None  # the allowed delay, and until when it holds
        self._rests_until = -math.inf

    def note_first_token(self, tenant: str, waited_s: float) -> None:
        """Of an interactive request, since it reached the engine."""
        now = self._clock()
        self._seen_at.pop(tenant, None)
        self._seen_at[tenant] = now
        while now - self._seen_at[oldest := next(iter(self._seen_at))] > _MAX_END_S:
            del self._seen_at[oldest], self._waits_s[oldest]
        self._waits_s.setdefault(tenant, _Recent()).append(waited_s)
        if (pause_s := now - self._last_at) > _MAX_END_S:
            self._pauses_s.clear()
        else:
            self._pauses_s.append(pause_s)
        self._last_at, self._terms = now, None

    @property
    def allowed_delay_s(self) -> float:
        """Of a first token, on average. Infinite while nobody is expected."""
        if self._terms is None:
            usual_s = min(map(statistics.median, self._waits_s.values()), default=math.inf)
            end_s = min(max(_PAUSES_TO_END * max(self._pauses_s, default=0), _MIN_END_S), _MAX_END_S)
            self._terms = DELAY_SHARE * usual_s, self._last_at + end_s
        delay_s, until = self._terms
        return delay_s if self._clock() < until else math.inf

    @property
    def rest_s(self) -> float:
        """Until the next step of flex work alone may begin."""
        return max(0.0, self._rests_until - self._clock())

    def longest_step_s(self, base_s: float) -> float:
        """Where rests are needed, most gets done by steps that are half overhead."""
        return 2 * max(self.allowed_delay_s, base_s)

    def rest_after(self, step_s: float, began_at: float) -> None:
        if 0 < (free_s := 2 * self.allowed_delay_s) < step_s:
            self._rests_until = began_at + min(step_s * step_s / free_s, step_s + _MAX_REST_S)
