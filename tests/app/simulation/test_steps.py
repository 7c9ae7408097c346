"""Taking many steps at once must give the times that the simulated engine gives, one step at a time."""

import random

import pytest

from stopline.app.simulation.clock import VirtualClock
from stopline.app.simulation.steps import Stepper
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.engine.simulated.core import SimulatedCore
from stopline.deployments.messages import QueueKey, SequenceRequest


class Ones:
    is_complete = False

    def draw(self):
        return 1, None


def make_arrivals(seed):
    rng, at_s = random.Random(seed), 0.0
    for number in range(40):
        at_s += rng.expovariate(3)
        prompt_ids = [1000 + number] * rng.randint(1, 400)
        key = QueueKey(arrived_at=at_s)
        request = SequenceRequest(prompt_ids=prompt_ids, max_tokens=rng.randint(1, 200), queue_key=key)
        yield at_s, Sequence(number, request)


def note(times, step, now):
    for output in step.outputs:
        times.setdefault(("first", output.sequence), now)
        times["last", output.sequence] = now


def step_singly(engine, arrivals):
    now, times = 0.0, {}
    core = SimulatedCore(engine, lambda: now)
    while arrivals or core.scheduler.has_work:
        if not core.scheduler.has_work:
            now = max(now, arrivals[0][0])
        while arrivals and arrivals[0][0] <= now:
            core.add(arrivals.pop(0)[1], Ones())
        now += core.start_step()
        note(times, core.finish_step(), now)
    return times, core.scheduler.stats()


@pytest.mark.parametrize(("kv_tokens", "max_batch_size"), [(100_000, 64), (100_000, 3), (1200, 64)])
def test_runs_of_steps_end_when_single_steps_would(kv_tokens, max_batch_size):
    prices = {"base_ms": 10, "prefill_token_ms": 0.1, "decode_sequence_ms": 0.3, "context_token_ms": 0.002}
    engine = SimulatedConfig(
        simulated_profile={**prices, "attended_pair_ms": 1e-4, "kv_tokens": kv_tokens},
        max_batch_size=max_batch_size,
        max_batch_tokens=128,
        prefix_caching=False,
    )
    expected, stats = step_singly(engine, list(make_arrivals(kv_tokens)))
    assert bool(stats.preemptions) == (kv_tokens == 1200)

    clock, times = VirtualClock(), {}
    stepper = Stepper(engine, BLOCK_SIZE, clock, lambda step: note(times, step, clock.now))
    for at_s, sequence in make_arrivals(kv_tokens):
        clock.call_at(at_s, stepper.add, sequence)
    clock.run_until(lambda: len(times) == len(expected) and not stepper.scheduler.has_work)
    assert times == pytest.approx(expected)
    assert stepper.scheduler.stats() == stats
    stepper.scheduler.check_integrity()
