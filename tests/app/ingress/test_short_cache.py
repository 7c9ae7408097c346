"""Requests to an engine whose KV cache is shorter than the model's context."""

import pytest

from stopline.deployments.messages import Beams, OutputFormat
from tests.app.ingress.test_pipeline import answer, make_request
from tests.support.api import said, serving


@pytest.fixture
async def post(service):
    service.group.max_seq_len = 40
    async with serving(service) as api:

        async def post(path="/v1/completions", **fields):
            return await api.http.post(path, json={"prompt": "6", "temperature": 0, **fields})

        post.http = api.http
        yield post


@pytest.mark.parametrize(
    "fields",
    [{}, {"output_format": OutputFormat("regex", "( tick| tock)+!")}, {"beams": Beams(2)}],
    ids=["plain", "format", "beams"],
)
async def test_an_answer_ends_with_length_where_its_groups_cache_does(service, post, fields):
    for length in (12, 7):
        service.group.max_seq_len = length
        [choice] = await answer(service, make_request("6", max_tokens=100, **fields))
        finish = choice.finish
        assert (finish.reason, finish.prompt_tokens + finish.completion_tokens) == ("length", length)
        assert (await post("/tokenize")).json()["max_model_len"] == length


async def test_a_longer_prompt_is_truncated_to_fit_or_refused(post):
    usage = (await post(prompt="x" * 50 + "6", max_tokens=5, truncate_prompt_tokens=-1)).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (35, 5)
    refused = await post(prompt="x" * 50 + "6")
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert "40 tokens" in refused.text


async def test_a_history_is_truncated_to_fit(post):
    turns = [*said("x" * 50), {"role": "assistant", "content": "y"}, *said("6")]
    reply = await post.http.post("/v1/responses", json={"input": turns, "truncation": "auto"})
    assert reply.status_code == 200 and "left out the oldest 2" in reply.headers["warning"]
