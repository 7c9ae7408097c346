"""What a batch costs interactive requests: the real scheduler and a simulated H100, on a virtual clock.

python -m benchmarks.spare
"""

import itertools
import math
import random
import statistics
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.engine.simulated.core import SimulatedCore
from stopline.deployments.messages import QueueKey, SequenceRequest

_SEVENS: Any = SimpleNamespace(is_complete=False, draw=lambda: (7, None))
_WARM_UP_S = 2.0


class Traffic(NamedTuple):
    per_s: float
    prompt_tokens: int
    max_tokens: int


class Outcome(NamedTuple):
    first_tokens_s: list[float]
    batch_tokens_per_s: float


def run(traffic: Traffic, seconds: float, num_lines: int, is_flex: bool = True, **settings: Any) -> Outcome:
    """`num_lines` of another tenant, each of 1,000 tokens in and 100 out, are open all the time."""
    now, ids, chance = 0.0, itertools.count(), random.Random(0)
    core = SimulatedCore(SimulatedConfig(**{"max_batch_size": 256} | settings), lambda: now)
    arrivals, waiting, lines, waits_s, num_done = _arrive(traffic.per_s, chance), {}, set(), [], 0
    next_at = next(arrivals)

    def add(length: int, max_tokens: int, key: QueueKey) -> int:
        number = next(ids)
        request = SequenceRequest(prompt_ids=[number] * length, max_tokens=max_tokens, queue_key=key)
        core.add(Sequence(number, request), _SEVENS)
        return number

    while now < seconds:
        while len(lines) < num_lines:
            lines.add(add(1000, 100, QueueKey("batch", 0, now, str(next(ids)), is_flex)))
        scheduler = core.scheduler
        if rest_s := scheduler.rest_s if scheduler.has_work else math.inf:
            step, ends_at = None, min(now + rest_s + 1e-9, next_at, seconds)
        else:
            step, ends_at = True, now + core.start_step()
        while next_at <= ends_at:
            now, length = next_at, round(traffic.prompt_tokens * chance.uniform(0.5, 1.5))
            waiting[add(length, traffic.max_tokens, QueueKey("chat", 0, now))] = now
            next_at = next(arrivals)
        now = ends_at
        for output in core.finish_step().outputs if step else ():
            if (arrived_at := waiting.pop(output.sequence, 0)) > _WARM_UP_S:
                waits_s.append(now - arrived_at)
            if output.sequence in lines:
                num_done += 1 + 1000 * (output.admission is not None)
                lines -= {output.sequence} if output.finished else set()
    return Outcome(waits_s, num_done / seconds)


def _arrive(per_s: float, chance: random.Random) -> Iterator[float]:
    return itertools.accumulate(chance.expovariate(per_s) if per_s else math.inf for _ in itertools.count())


def _summarize(waits_s: list[float]) -> list[float]:
    return [statistics.mean(waits_s), statistics.median(waits_s), statistics.quantiles(waits_s, n=20)[-1]]


def main() -> None:
    alone = run(Traffic(0, 0, 0), 10, 512).batch_tokens_per_s
    plain = run(Traffic(0, 0, 0), 10, 512, is_flex=False).batch_tokens_per_s
    print(f"A batch alone: {alone:.0f} tokens/s, {alone / plain:.2f} of the same as ordinary requests")
    print("| Interactive requests | First token | Beside a batch: mean, median, p95 | Batch's speed |")
    print("|---|---|---|---|")
    for traffic in (
        Traffic(1, 100, 50),
        Traffic(1, 4000, 200),
        Traffic(10, 1000, 200),
        Traffic(30, 1000, 200),
    ):
        seconds = 100 / traffic.per_s
        usual, beside = _summarize(run(traffic, seconds, 0).first_tokens_s), run(traffic, seconds, 512)
        ratios = (
            slowed / plain for slowed, plain in zip(_summarize(beside.first_tokens_s), usual, strict=True)
        )
        print(
            f"| {traffic.per_s} a second, {traffic.prompt_tokens} in, {traffic.max_tokens} out "
            f"| {1000 * usual[0]:.0f} ms | {', '.join(f'{each:.2f}' for each in ratios)} "
            f"| {beside.batch_tokens_per_s / alone:.2f} |"
        )


if __name__ == "__main__":
    main()
