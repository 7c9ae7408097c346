"""One tenant sends ten batches' worth of endless requests through the real pipeline."""

import asyncio
import contextlib
import time

import pytest

from stopline.app.api.http.keys import CALLER, Caller, Keys
from stopline.deployments.messages import Request, Sampling, TextPrompt
from tests.support.local import local_service
from tests.support.waiting import eventually


@pytest.fixture
def ask(tmp_path):
    (tmp_path / "keys.yaml").write_text("loud: loud\nquiet: quiet")
    keys = Keys(None, tmp_path / "keys.yaml")

    async def ask(service, prompt, tenant, **fields):
        CALLER.set(Caller(keys, {"x-api-key": tenant}))
        fields |= {"prompts": [TextPrompt(prompt)], "sampling": Sampling(temperature=0)}
        deltas = service.generate(Request(id="r", arrived_at=time.time(), **fields))
        return "".join([delta.text async for delta in deltas])

    return lambda *arguments, **fields: asyncio.create_task(ask(*arguments, **fields))


@pytest.fixture
async def flooded(reciter, ask):
    with local_service(reciter, max_batch_size=2, max_resumes=0) as service:
        flood = [ask(service, "6", tenant="loud") for _ in range(20)]
        await eventually(lambda: service.replica.queue.num_waiting == 16)
        yield service, flood
        for task in flood:
            task.cancel()
            with contextlib.suppress(BaseException):
                await task


async def test_another_tenant_and_an_urgent_request_pass_every_queue(flooded, ask):
    service, flood = flooded
    assert await ask(service, "3", tenant="quiet") == " Well hello, yes please"
    assert await ask(service, "3", tenant="loud", priority=-1) == " Well hello, yes please"
    assert not any(task.done() for task in flood)


async def test_requests_that_never_reached_a_failed_group_use_up_no_resume(flooded):
    service, flood = flooded
    service.break_engine()
    await eventually(lambda: service.replica.queue.num_waiting == 12)
    assert sum(task.done() for task in flood) == 4
