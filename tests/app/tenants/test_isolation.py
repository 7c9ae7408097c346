"""Who may reuse whose cached prefix, on the real pipeline."""

import secrets

import pytest

from stopline.app.api import handle
from stopline.app.api.registry import ModelRegistry
from stopline.deployments.observability import metrics
from tests.support.api import said, serving

BODIES = {
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/chat/completions": lambda text: {"messages": said(text)},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": said(text)},
    "/v2/models/ensemble/generate": lambda text: {"text_input": text},
}


def fresh_prompt():
    return f"{secrets.token_hex(40)}2"


async def count_cached(service, prompt, **fields):
    reply = await handle.generate(ModelRegistry.of(service), {"prompt": prompt, **fields})
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


async def test_a_salted_prompt_is_a_hit_only_under_its_salt(api):
    prompt = fresh_prompt()
    hits = [
        await count_cached(api.service, prompt, cache_salt=salt) > 0 for salt in ("a", None, "b", "a", "")
    ]
    assert hits == [False, False, False, True, True]


@pytest.mark.parametrize("path", BODIES)
async def test_every_api_passes_on_the_salt_and_the_priority(api, path):
    for salt, priority in [("a", -3), ("b", -2), ("a", 0)]:
        body = {**BODIES[path]("2"), "cache_salt": salt, "priority": priority}
        reply = await api.http.post(path, json=body)
        assert (reply.status_code, reply.headers.get("warning")) == (200, None)
    first, other, again = api.service.group.submitted[-3:]
    assert first.cache_seed == again.cache_seed != other.cache_seed
    assert first.queue_key.priority < other.queue_key.priority < again.queue_key.priority == 0


async def test_a_reset_forgets_every_prefix_and_harms_no_running_answer(api):
    prompt = fresh_prompt()
    await count_cached(api.service, prompt)
    chunks = handle.stream(ModelRegistry.of(api.service), {"prompt": "6", "max_tokens": 20, "temperature": 0})
    text = (await anext(chunks))["text"]
    api.service.replica.reset_prefix_cache()
    assert [await count_cached(api.service, prompt) > 0 for _ in range(2)] == [False, True]
    assert text + "".join([chunk["text"] async for chunk in chunks]) == " tick tock" * 10


async def test_each_key_has_its_own_cache_and_pays_for_its_prompts(api, tmp_path):
    (tmp_path / "keys.yaml").write_text("ann: a\nbob: {key: b, tokens_per_minute: 1}")
    body = {"prompt": fresh_prompt(), "max_tokens": 1}
    async with serving(api.service, None, tmp_path / "keys.yaml") as server:
        *served, refused = [
            await server.http.post("/v1/completions", json=body, headers={"x-api-key": key}) for key in "aabb"
        ]
    usages = [reply.json()["usage"] for reply in served]
    assert [usage["prompt_tokens_details"]["cached_tokens"] > 0 for usage in usages] == [False, True, False]
    assert api.service.meter.values[metrics.TENANT_TOKENS, "bob", "prompt"] == [usages[2]["prompt_tokens"]]
    assert refused.status_code == 429


async def test_a_triton_batch_that_overdraws_is_not_cut_short(api, tmp_path):
    (tmp_path / "keys.yaml").write_text("cid: {key: c, tokens_per_minute: 1}")
    rows = {"text_input": [fresh_prompt(), fresh_prompt()], "top_k": [1, 2], "max_tokens": 1}
    async with serving(api.service, None, tmp_path / "keys.yaml") as server:
        replies = [
            await server.http.post("/v2/models/ensemble/generate", json=rows, headers={"x-api-key": "c"})
            for _ in range(2)
        ]
    assert [reply.status_code for reply in replies] == [200, 429]
