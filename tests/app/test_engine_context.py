"""The ingress, once an engine has told it that its cache is shorter than the model's context."""

import pytest

from stopline.app.ingress.assembly import assemble
from stopline.app.ingress.context import ContextFitter
from stopline.app.ingress.tenants import Ledger
from stopline.deployments.messages.errors import ReplicaLostError
from tests.support.api import serving
from tests.support.local import local_service


@pytest.fixture(scope="module")
async def post(reciter):
    replies = [ReplicaLostError("Engine"), 40]

    async def ask_engine():
        if isinstance(reply := replies.pop(0), Exception):
            raise reply
        return reply

    with local_service(reciter) as local:
        fitter, ledger = ContextFitter(local._preprocessor, ask_engine), Ledger(local.settings, local.meter)
        service = assemble(local.settings, local.model, fitter, local.postprocessor, local.is_ready, ledger)
        async with serving(fitter.attach(service, ask_now=True)) as api:

            async def post(path="/v1/completions", **fields):
                return await api.http.post(path, json={"prompt": "6", "temperature": 0, **fields})

            yield post


async def test_even_a_format_ends_with_length_where_the_cache_does(post):
    reply = (await post(max_tokens=100, structured_outputs={"regex": "( tick| tock)+!"})).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 40)
    assert (await post("/tokenize")).json()["max_model_len"] == 40


async def test_a_longer_prompt_is_refused_or_truncated_to_fit(post):
    refused = await post(prompt="x" * 50 + "6")
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert "40 tokens" in refused.text
    usage = (await post(prompt="x" * 50 + "6", max_tokens=5, truncate_prompt_tokens=-1)).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (35, 5)
