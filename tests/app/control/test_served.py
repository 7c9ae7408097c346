import asyncio
from collections import Counter

import pytest

from stopline.app.graph.settings import Settings
from stopline.app.ingress.served import ServedModel
from stopline.deployments.messages.errors import ServingError


class Revision:
    def __init__(self, **settings):
        self.settings = Settings.parse(settings)

    async def generate(self, request, delivered):
        yield self


async def ask(model):
    [answerer] = [each async for each in model.generate(None)]
    return answerer


async def test_requests_follow_the_shares():
    old, new, next_one = Revision(), Revision(), Revision()
    model = ServedModel({old: 3, new: 1, next_one: 0})
    counts = Counter([await ask(model) for _ in range(2000)])
    assert counts.keys() == {old, new} and 350 < counts[new] < 650


async def test_between_two_revisions_requests_wait_for_whichever_comes():
    old, new = Revision(max_open_requests=2), Revision()
    model = ServedModel({old: 0, new: 0})
    waiting = [asyncio.create_task(ask(model)) for _ in range(2)]
    await asyncio.sleep(0)
    assert await model.is_ready()
    with pytest.raises(ServingError, match="full"):
        await ask(model)
    model.share_out({old: 0, new: 1})
    assert await asyncio.gather(*waiting) == [new, new]


async def test_the_wait_ends_with_its_limit_or_with_the_model():
    with pytest.raises(ServingError, match="no engine group came up"):
        await ask(ServedModel({Revision(engine_wait_s=0.01): 0}))
    waiting = asyncio.create_task(ask(model := ServedModel({Revision(): 0})))
    await asyncio.sleep(0)
    model.remove()
    with pytest.raises(ServingError, match="removed"):
        await waiting


async def test_waiting_requests_follow_their_name_to_another_model():
    other, renamed = Revision(model="z"), Revision(model="m", served_model_names="chat")
    waiting = asyncio.create_task(ask(model := ServedModel({Revision(model="m"): 0})))
    await asyncio.sleep(0)
    model.remove([ServedModel({other: 1}), ServedModel({renamed: 1})])
    assert await waiting is renamed
