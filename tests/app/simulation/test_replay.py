import numpy as np
import pytest

from stopline.app.graph.settings import Settings
from stopline.app.simulation.replay import simulate
from stopline.deployments.fleet.routing import RoundRobin, Router
from stopline.deployments.fleet.traces.synthetic import make_trace
from stopline.deployments.fleet.traces.trace import Trace, TracedRequest

PROFILE = {"base_ms": 10, "prefill_token_ms": 0.1, "decode_sequence_ms": 1, "kv_tokens": 100_000}


def settings(startup_s=0, **given):
    return Settings.parse({"simulated_profile": PROFILE | {"startup_s": startup_s}, **given})


def test_a_lone_request_takes_what_the_profile_says():
    outcome = simulate(Trace([TracedRequest(0, 1000, 11)]), settings(min_replicas=2, tensor_parallel_size=4))
    assert outcome.first_token_s == pytest.approx([0.110 + 0.002])
    assert outcome.token_s == pytest.approx([0.011])
    assert outcome.gpu_hours == pytest.approx(8 * 0.221 / 3600)


def test_our_router_finds_a_conversations_cache_and_round_robin_does_not():
    arrivals = [
        TracedRequest(
            turn * 5 + chat, 512 * (turn + 1) + 9, 20, tuple(range(10 * chat, 10 * chat + turn + 1))
        )
        for turn in range(4)
        for chat in range(5)
    ]
    trace, fleet = Trace(arrivals, 512), settings(min_replicas=4, engine="tensorrt")
    assert simulate(trace, fleet, num_routers=3).cached_tokens.sum() == 5 * 512 * (1 + 2 + 3)
    assert simulate(trace, fleet, RoundRobin).cached == 0


def test_the_same_arguments_give_the_same_outcome():
    trace = make_trace(100, 20, 600, 30, prefix_tokens=200)
    first, second = (simulate(trace, settings(min_replicas=3), num_routers=4) for _ in range(2))
    assert first.summarize() == second.summarize()


@pytest.mark.parametrize(
    ("limit", "served"),
    [({"max_seq_len": 5010}, [0, 1, 1, 1]), ({"max_open_requests": 2}, [1, 1, 0, 0]), ({}, [1, 1, 1, 1])],
)
def test_a_refused_request_is_a_miss(limit, served):
    trace = Trace([TracedRequest(0, 5001, 10), *[TracedRequest(0.1, 100, 10)] * 3])
    outcome = simulate(trace, settings(first_token_target_s=60, token_target_s=1, **limit))
    assert outcome.is_served.tolist() == outcome.is_within.tolist() == served


def test_max_queue_wait_keeps_the_rest_prompt():
    outcome = simulate(make_trace(150, 20, 1000, 2), settings(max_queue_wait_s=0.5))
    assert 0.3 < outcome.is_served.mean() < 0.7
    assert np.nanpercentile(outcome.first_token_s, 90) < 1


def test_groups_are_paid_for_from_their_order_until_they_are_gone():
    trace = Trace([TracedRequest(0, 100, 2), TracedRequest(1000, 100, 2)])
    outcome = simulate(trace, settings(90, min_replicas=0, downscale_delay_s=60))
    assert outcome.first_token_s == pytest.approx([90, 90], abs=1.1)
    assert outcome.gpu_hours * 3600 == pytest.approx(90 + 60 + 90, abs=4)


def test_the_fleet_grows_until_the_targets_hold():
    outcome = simulate(make_trace(700, 4, 5000, 5), settings(20, max_replicas=12, token_target_s=0.5))
    assert not outcome.is_within[40:80].any()
    assert outcome.is_within[-300:].mean() > 0.9
    assert outcome.decoders.extent[1] <= 5


def test_requests_that_are_turned_away_count_as_load():
    outcome = simulate(make_trace(500, 5, 5000, 2), settings(10, max_replicas=12, max_queue_wait_s=0.1))
    assert outcome.is_served[:50].mean() < 0.5
    assert outcome.is_served[-150:].mean() > 0.85


def test_a_prefill_group_keeps_long_prompts_from_stalling_streams():
    trace = make_trace(60, 1, 6000, 100)
    mixed, split = (
        simulate(trace, settings(token_target_s=0.02, first_token_target_s=9, **pools))
        for pools in ({"min_replicas": 2}, {"prefill_replicas": 1})
    )
    assert np.max(split.token_s) < 0.02 < np.max(mixed.token_s)
    assert split.cached == 0
    assert split.gpu_hours == pytest.approx(mixed.gpu_hours, rel=0.1)


def test_each_pool_scales_by_its_own_work():
    fleet = settings(5, max_replicas=8, prefill_replicas=1, max_prefill_replicas=8)
    outcome = simulate(make_trace(300, 3, 6000, 20), fleet)
    assert outcome.readers.counts[-1].ready in (2, 3)
    assert outcome.is_within[-100:].mean() > 0.9


def test_no_router_is_told_how_long_an_answer_will_be():
    limits = set()

    class Watching(Router):
        def route(self, demand, now):
            limits.add(demand.first.max_tokens)
            return super().route(demand, now)

    trace = Trace([TracedRequest(0, 100, 5), TracedRequest(9, 100, 50)])
    outcome = simulate(trace, settings(max_seq_len=1000), Watching)
    assert limits == {900}
    assert outcome.token_s == pytest.approx([0.011, 0.011])
