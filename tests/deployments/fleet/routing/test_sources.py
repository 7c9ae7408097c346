"""When a prompt is read on a prefill group that is too busy for its first token's target."""

import pytest

from stopline.deployments.fleet.routing import Demand, Router
from stopline.deployments.fleet.routing.sources import choose_reader
from stopline.deployments.fleet.timing.slack import NUM_BUCKETS
from stopline.deployments.fleet.timing.step_model import StepModel
from stopline.deployments.messages import SequenceRequest
from stopline.deployments.messages.config import RoutingConfig
from stopline.deployments.messages.reports import GroupLoad
from tests.deployments.fleet.routing.test_router import PROFILE, Group, text

CONFIG = RoutingConfig(first_token_target_s=1, token_target_s=0.02)


def make_router(**load):
    group, router = Group(kv_tokens=500_000, max_batch_size=64), Router(CONFIG)
    group.reporter.describe(fetch_token_s=1e-6, lends_prefixes=True)
    group.accept(None, SequenceRequest(prompt_ids=text(3000), max_tokens=3))  # so that its prices count
    group.run()
    router.update("group", group.reporter.snapshot())
    view = router.groups["group"]
    view.model, view.load = StepModel(**PROFILE), GroupLoad(**load)
    return router


@pytest.mark.parametrize(("slack_bucket", "is_read_elsewhere"), [(10, False), (2, True)])
def test_one_first_token_is_not_saved_at_the_cost_of_several_streams(slack_bucket, is_read_elsewhere):
    decoders = make_router(running=20, slack=[20 * (each == slack_bucket) for each in range(NUM_BUCKETS)])
    readers = make_router(waiting=1, prefill_tokens=60_000)
    demand = Demand([SequenceRequest(prompt_ids=text(20_000), max_tokens=100)])
    assert bool(choose_reader(demand, decoders, readers, 0)) == is_read_elsewhere
