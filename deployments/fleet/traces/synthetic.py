"""Makes a trace from a rate and lengths."""

import random

from stopline.deployments.fleet.traces.trace import Trace, TracedRequest

_BLOCK_SIZE = 64


def make_trace(
    count: int, rate: float, prompt_tokens: int, output_tokens: int, prefix_tokens: int = 0
) -> Trace:
    """Requests that come independently, `rate` a second. All begin with the same `prefix_tokens`."""
    rng, at_s, arrivals = random.Random(0), 0.0, []
    prefix_ids = tuple(range(prefix_tokens // _BLOCK_SIZE))
    for _ in range(count):
        arrivals.append(TracedRequest(at_s, prompt_tokens, output_tokens, prefix_ids))
        at_s += rng.expovariate(1)
    return Trace(arrivals, _BLOCK_SIZE if prefix_ids else None).at_speed(rate * at_s / count)
