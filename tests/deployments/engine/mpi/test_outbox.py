import asyncio

import pytest
from msgspec.structs import replace

from stopline.deployments.engine.mpi.outbox import Outbox
from stopline.deployments.messages import Admission, EngineStats, Failure, Output, Step, Stops

TOKEN = Output(0, [7])


class Rank:
    """Sequence 0 may wait for 40 ms, and has had its first token."""

    def __init__(self):
        self.now, self.writes = 0.0, []
        self.outbox = Outbox(lambda *steps: self.writes.append(len(steps)), lambda: self.now)
        self.outbox.allow(0, 0.04)
        self.step(0.1, replace(TOKEN, admission=Admission()))

    def step(self, seconds, *outputs):
        self.now += seconds
        self.outbox.add(Step(list(outputs), EngineStats()))


@pytest.mark.parametrize(
    ("step_s", "writes"), [(0.009, [1, 4, 4]), (0.015, [1, 2, 2, 2, 2]), (0.03, [1] * 9)]
)
async def test_steps_share_a_write_only_within_the_time_allowed(step_s, writes):
    rank = Rank()
    for _ in range(8):
        rank.step(step_s, TOKEN)
    assert rank.writes == writes


@pytest.mark.parametrize(
    "outputs",
    [
        [replace(TOKEN, finished=True)],
        [replace(TOKEN, failure=Failure("internal", "broken"))],
        [TOKEN, Output(1, [7])],
        [],
    ],
    ids=["an end", "a failure", "a neighbour that may not wait", "a part of a prompt"],
)
async def test_what_somebody_waits_for_goes_at_once_and_in_order(outputs):
    rank = Rank()
    rank.step(0.001, TOKEN)
    rank.step(0.001, *outputs)
    assert rank.writes == [1, 2]


async def test_a_step_that_no_other_follows_is_still_sent():
    rank = Rank()
    rank.step(0.001, TOKEN)
    assert rank.writes == [1]
    await asyncio.sleep(0.05)
    assert rank.writes == [1, 1]


def test_only_stops_that_the_engine_cannot_see_need_watching():
    unseen = [{"strings": ("a",)}, {"patterns": ("a",)}, {"criteria": ({"type": "json"},)}]
    assert all(Stops(**fields).need_watching for fields in [*unseen, {"token_sequences": ((0,),)}])
    assert not Stops(strings=("",), token_ids=(3,)).need_watching
