"""Steps take what the step model says, on a virtual clock and on the wall's."""

import asyncio
from types import SimpleNamespace

import pytest

from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.engine.simulated import backend
from stopline.deployments.engine.simulated.config import PROFILES, SimulatedConfig, SimulatedSpec
from stopline.deployments.engine.simulated.core import SimulatedCore
from stopline.deployments.fleet.timing.step_model import StepLoad
from stopline.deployments.messages import SequenceRequest
from stopline.deployments.messages.config import ModelConfig
from tests.support.reciter import PIECES
from tests.support.sequences import recite

SEVENS = SimpleNamespace(is_complete=False, draw=lambda: (7, None))


class Simulation:
    def __init__(self, profile, **settings):
        self.now = 0.0
        self.core = SimulatedCore(SimulatedConfig(simulated_profile=profile, **settings), lambda: self.now)

    def run(self, *prompts, max_tokens):
        """Each step with its length in milliseconds."""
        for number, prompt in enumerate(prompts):
            self.core.add(Sequence(number, SequenceRequest(prompt_ids=prompt, max_tokens=max_tokens)), SEVENS)
        steps = []
        while self.core.scheduler.has_work:
            self.now += (seconds := self.core.start_step())
            steps.append((round(seconds * 1000, 6), self.core.finish_step()))
            self.core.scheduler.check_integrity()
        return steps


@pytest.mark.parametrize(
    ("price", "expected"),
    [
        ("base_ms", [1, 1, 1, 1]),
        ("prefill_token_ms", [32, 8, 0, 0]),
        ("attended_pair_ms", [sum(range(1, 33)), sum(range(33, 41)), 0, 0]),
        ("decode_sequence_ms", [0, 0, 1, 1]),
        ("context_token_ms", [0, 0, 41, 42]),
    ],
)
def test_each_number_prices_its_own_work(price, expected):
    steps = Simulation({price: 1}, max_batch_tokens=32).run([1] * 40, max_tokens=3)
    assert [ms for ms, _ in steps] == expected


def test_the_default_profile_has_the_published_fit():
    load = StepLoad.of([(0, 1000)], [2000] * 10)
    assert PROFILES["llama-8b-h100"].predict_s(load) * 1000 == pytest.approx(
        4.5 + 13.4 + 0.575575 + 0.154 + 0.348
    )


def test_a_cached_prefix_takes_no_time():
    simulation = Simulation({"prefill_token_ms": 1})
    [(cold, _)], [(warm, step)] = (simulation.run([1] * 100, max_tokens=1) for _ in range(2))
    assert (cold, warm, step.outputs[0].admission.cached_tokens) == (100, 4, 96)


def test_the_queue_is_timed_on_the_callers_clock():
    steps = Simulation({"base_ms": 60_000}, max_batch_size=1).run([1], [2], max_tokens=2)
    assert [step.outputs[0].admission.queued_s for _, step in steps[::2]] == [0, 120]


def test_a_full_cache_preempts_and_the_work_is_done_again():
    steps = Simulation({"prefill_token_ms": 1, "kv_tokens": 64}).run([1] * 16, [2] * 16, max_tokens=40)
    assert sum(len(output.token_ids) for _, step in steps for output in step.outputs) == 80
    assert steps[-1][1].stats.preemptions > 0
    assert sum(ms for ms, _ in steps) > 32


def test_a_sequence_that_is_removed_during_a_step_has_no_output():
    core = Simulation("instant").core
    core.add(Sequence(0, recite("1")), SEVENS)
    core.start_step()
    core.remove(0)
    step = core.finish_step()
    assert (step.outputs, step.stats.kv_blocks_used) == ([], 0)


async def test_late_timers_do_not_add_up_and_a_pause_brings_no_burst(reciter, monkeypatch):
    clock = SimpleNamespace(now=100.0)

    async def oversleep(seconds):
        clock.now += max(seconds, 0) + 0.003

    monkeypatch.setattr(backend, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(backend, "asyncio", SimpleNamespace(Event=asyncio.Event, sleep=oversleep))
    spec = SimulatedSpec(
        model=ModelConfig(model=str(reciter)),
        engine=SimulatedConfig(simulated_profile={"base_ms": 10}),
        max_seq_len=512,
        vocab_size=len(PIECES),
        link_path="",
    )
    engine = backend.SimulatedBackend(spec)
    first = asyncio.create_task(engine.step())
    await asyncio.sleep(0)
    engine.submit(0, recite("1", 300))
    await first
    for _ in range(99):
        await engine.step()
    assert clock.now == pytest.approx(101.003)
    clock.now = 200
    for _ in range(100):
        await engine.step()
    assert clock.now == pytest.approx(200.903)
