"""What the engine makes is charged, through the real pipeline, whether or not the client gets it."""

import asyncio
import contextlib
import time

import pytest

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.keys import CALLER, Caller, Keys
from stopline.deployments.messages import Beams, OutputFormat, Request, Sampling, Stops, TextPrompt
from stopline.deployments.observability import metrics
from stopline.deployments.preprocess.grammar import writer
from tests.support.local import local_service
from tests.support.waiting import eventually


@pytest.fixture
async def service(reciter):
    with local_service(reciter) as service:
        yield service


@pytest.fixture
def ask(service, tmp_path):
    (tmp_path / "keys.yaml").write_text("ann: {key: ann, tokens_per_minute: 30}\nbob: bob\ncid: cid")
    keys = Keys(None, tmp_path / "keys.yaml")

    async def ask(tenant, prompt="6", **fields):
        CALLER.set(Caller(keys, {"x-api-key": tenant}))
        fields |= {"prompts": [TextPrompt(prompt)], "sampling": Sampling(temperature=0)}
        return [delta async for delta in service.generate(Request(id="r", arrived_at=time.time(), **fields))]

    return ask


def charged(service, tenant):
    return service.meter.values[metrics.TENANT_TOKENS, tenant, "completion"]


@pytest.mark.parametrize("placement", ["colocated", "split"])
async def test_a_hang_up_is_charged_however_the_answer_is_held_back(service, ask, placement):
    held_text = Stops(patterns=("(?s)tick.*never",))
    for fields in (
        {"n": 16},
        {"n": 16, "stream": True},
        {"beams": Beams(4), "stream": True},
        {"n": 4, "stream": True, "stops": held_text},
    ):
        service.place(placement)  # with a fresh ledger
        asking = asyncio.create_task(ask("ann", **fields))
        bucket = lambda: service._ledger._quotas["ann"].bucket.charge()  # noqa: E731
        await eventually(lambda: bucket() > 40)  # noqa: B023
        assert asking.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asking
        with pytest.raises(HttpError, match="tokens_per_minute"):
            await ask("ann")
        await eventually(lambda: charged(service, "ann"))
        assert charged(service, "ann").pop() > 30


@pytest.mark.parametrize("placement", ["colocated", "split"])
async def test_a_finished_answer_is_charged_its_usage_and_a_search_all_its_beams(service, ask, placement):
    service.place(placement)
    for stream in (False, True):
        await ask("bob", n=3, max_tokens=5, stream=stream)
    await ask("bob", beams=Beams(4), max_tokens=5)
    whole, streamed, search = charged(service, "bob")
    assert whole == streamed == 15
    assert 5 < search <= 20


async def test_tenants_share_no_compiled_grammar(ask):
    writer._validated.cache_clear()
    for tenant in ("bob", "bob", "cid"):
        await ask(tenant, output_format=OutputFormat("regex", "a+"), max_tokens=1)
    assert writer._validated.cache_info()[:2] == (1, 2)
