import json
import math

import pytest

from stopline.app.api import handle
from stopline.app.api.registry import ModelRegistry
from stopline.deployments.messages import Delta
from stopline.deployments.messages.errors import ServingError
from tests.support.api import HANG, ScriptedService, said


async def collect(models, request):
    return [chunk async for chunk in handle.stream(models, request)]


@pytest.mark.parametrize(
    ("asked", "text"), [({"prompt": "1"}, " Oaks have a "), ({"messages": said("1")}, "Oaks have a ")]
)
async def test_both_methods_give_the_same_plain_answer(api, asked, text):
    request = {**asked, "temperature": 0, "stop": ("branch",)}
    whole = await handle.generate(ModelRegistry.of(api.service), request)
    chunks = await collect(ModelRegistry.of(api.service), request)
    assert whole["text"] == "".join(chunk["text"] for chunk in chunks) == text
    for ending in (whole, chunks[-1]):
        assert (ending["finish_reason"], ending["stop_reason"]) == ("stop", "branch")
        assert ending["usage"]["completion_tokens"] == 4
    assert all(chunk["finish_reason"] is chunk["usage"] is None for chunk in chunks[:-1])
    assert json.loads(json.dumps([whole, chunks])) == [whole, chunks]


async def test_several_choices_come_as_a_list_and_usage_comes_last(api):
    request = {"prompt": ["2", "3"], "temperature": 0, "max_tokens": 1}
    whole = await handle.generate(ModelRegistry.of(api.service), request)
    chunks = await collect(ModelRegistry.of(api.service), request)
    assert [choice["text"] for choice in whole["choices"]] == [" first", " Well"]
    assert [chunk["usage"] for chunk in chunks if chunk["usage"]] == [whole["usage"]]


async def test_the_callers_id_and_unknown_fields_come_back():
    service = ScriptedService()
    answer = await handle.generate(
        ModelRegistry.of(service), {"prompt": "a", "request_id": "job-7", "colour": 1}
    )
    assert (answer["request_id"], answer["unknown_fields"]) == ("job-7", ["colour"])
    assert service.requests[0].id == "job-7"


@pytest.mark.parametrize("call", [handle.generate, collect])
@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ("text", "must be a dict"),
        ({}, "either prompt or messages"),
        ({"prompt": "a", "messages": said("a")}, "either prompt or messages"),
        ({"prompt": "a", "stop_word": "b"}, "did you mean"),
        ({"prompt": "a", "model": "other"}, "does not exist"),
        ({"prompt": "a", "temperature": math.nan}, "JSON"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": b"a"}, "bytes"),
        ({"prompt": "a" * 2000}, "max_body_size"),
    ],
)
async def test_a_bad_request_is_a_builtin_value_error(call, asked, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        await call(ModelRegistry.of(ScriptedService(max_body_size=1024)), asked)
    assert type(caught.value) is ValueError
    assert caught.value.__context__ is caught.value.__cause__ is None


@pytest.mark.parametrize("call", [handle.generate, collect])
@pytest.mark.parametrize("kind", ["overloaded", "unavailable", "internal"])
async def test_any_other_failure_is_a_builtin_runtime_error(call, kind):
    with pytest.raises(RuntimeError, match="why") as caught:
        await call(
            ModelRegistry.of(ScriptedService(Delta(0, "a"), ServingError(kind, "why"))), {"prompt": "a"}
        )
    assert type(caught.value) is RuntimeError
    assert caught.value.__context__ is caught.value.__cause__ is None


async def test_closing_a_stream_closes_the_request():
    service = ScriptedService(Delta(0, "a"), HANG)
    chunks = handle.stream(ModelRegistry.of(service), {"prompt": "a"})
    await anext(chunks)
    await chunks.aclose()
    assert (len(service.requests), service.num_open) == (1, 0)
