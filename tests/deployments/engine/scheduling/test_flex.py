"""Flex work takes only what is spare. The clock is virtual."""

import statistics

from benchmarks.spare import Traffic, run
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.fleet.timing.spare_time import DELAY_SHARE, SpareTime
from stopline.deployments.messages import QueueKey, SequenceRequest
from tests.deployments.engine.simulated.test_time import SEVENS, Simulation

FLEX = QueueKey("batch", is_flex=True)


def add(simulation, number, length, max_tokens, queue_key):
    request = SequenceRequest(prompt_ids=[number] * length, max_tokens=max_tokens, queue_key=queue_key)
    simulation.core.add(Sequence(number, request), SEVENS)


def step(simulation):
    simulation.now += simulation.core.scheduler.rest_s + 1e-9
    simulation.now += simulation.core.start_step()
    outputs = simulation.core.finish_step().outputs
    simulation.core.scheduler.check_integrity()
    return outputs


def test_first_tokens_slow_by_under_a_tenth_and_the_batch_goes_on():
    traffic = Traffic(per_s=20, prompt_tokens=400, max_tokens=4)
    usual, beside, unfair = run(traffic, 12, 0), run(traffic, 12, 16), run(traffic, 4, 16, is_flex=False)
    waits_s = [statistics.mean(each.first_tokens_s) for each in (usual, beside, unfair)]
    assert waits_s[1] < 1.1 * waits_s[0] < waits_s[2] / 1.5
    assert beside.batch_tokens_per_s > 1000


def test_alone_it_runs_as_fast_as_any_work():
    nobody = Traffic(0, 0, 0)
    assert run(nobody, 1, 16) == run(nobody, 1, 16, is_flex=False)


def test_a_request_takes_its_place_and_blocks_at_once_and_has_the_step_to_itself():
    simulation = Simulation({"base_ms": 1, "kv_tokens": 160}, max_batch_size=2)
    for number in (1, 2):
        add(simulation, number, 60, 10, FLEX)
    step(simulation)
    add(simulation, 3, 60, 1, QueueKey("batch", priority=9))
    assert [output.sequence for output in step(simulation)] == [3]
    assert simulation.core.scheduler.stats().preemptions == 1


def test_it_flushes_no_cached_prefix():
    simulation = Simulation({"base_ms": 1, "kv_tokens": 320}, max_batch_size=1)
    add(simulation, 1, 100, 1, QueueKey())
    for number in range(2, 12):
        add(simulation, number, 100, 1, FLEX)
    while simulation.core.scheduler.has_work:
        step(simulation)
    add(simulation, 1, 100, 1, QueueKey())
    assert step(simulation)[0].admission.cached_tokens == 96


def test_the_quickest_tenant_sets_the_delay_until_the_traffic_is_over():
    now = 0.0
    spare = SpareTime(lambda: now)
    spare.note_first_token("quick", 0.01)
    for now in (30, 31, 32):  # noqa: B007
        spare.note_first_token("slow", 5)
    now = 120
    assert spare.allowed_delay_s == DELAY_SHARE * 0.01
    now = 123
    assert spare.allowed_delay_s == float("inf")
