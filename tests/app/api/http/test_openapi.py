import asyncio

import jsonschema
import pytest
from hypothesis import Phase, given, settings

from tests.support.api import serving
from tests.support.local import local_service


async def test_the_document_describes_the_request_types(scripted):
    document = (await scripted.http.get("/openapi.json")).json()
    body = document["paths"]["/v1/completions"]["post"]["requestBody"]["content"]["application/json"]
    validator = jsonschema.Draft202012Validator({**document, **body["schema"]})
    assert validator.is_valid({"prompt": [[1, 2]], "stop": "a", "stop_regex": ["b"], "top_k": -1})
    for wrong in ({}, {"prompt": "a", "n": 0}, {"prompt": "a", "top_k": -2}, {"prompt": "a", "stop": 7}):
        assert not validator.is_valid(wrong)


@pytest.fixture(scope="module")
async def small_api(reciter):
    """Its limits keep whatever is generated short."""
    with local_service(reciter, max_seq_len=96, max_n=2, max_prompts=2) as service:
        async with serving(service) as api:
            yield api


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
        *("/tokenize", "/detokenize", "/v2/models/{model}/generate", "/v2/models/{model}/infer"),
    ],
)
async def test_no_generated_request_gets_a_500_or_hangs(small_api, path):
    schemathesis = pytest.importorskip("schemathesis")
    document = (await small_api.http.get("/openapi.json")).json()
    for parameter in document["paths"][path]["post"]["parameters"]:
        parameter["schema"] = {"enum": ["ensemble", "tensorrt_llm"]}  # any other name ends at a 404
    operation = schemathesis.openapi.from_dict(document)[path]["POST"]
    valid, invalid = (operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode)

    @settings(max_examples=20, phases=[Phase.generate])
    @given(valid | invalid)
    def fuzz(case):
        reply = case.call(base_url=small_api.url, timeout=20)
        assert reply.status_code < 500, reply.text

    await asyncio.to_thread(fuzz)
