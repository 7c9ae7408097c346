import json

import openai
import pytest
from msgspec.structs import replace

from stopline.deployments.messages import Delta, OutputFormat
from stopline.deployments.messages.errors import ServingError
from tests.support.api import WEATHER, said, with_clients
from tests.support.reciter import CONTEXT


async def both_ways(api, text, **fields):
    fields = {"model": "reciter", "input": text, "temperature": 0, **fields}
    whole = await api.openai.responses.create(**fields)
    async with api.openai.responses.stream(**fields) as stream:
        events = [event async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    streamed = events[-1].response
    assert events[-1].type == f"response.{streamed.status}"
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == whole.output_text
    return whole, streamed


async def test_reasoning_and_text_are_two_items(api):
    for response in await both_ways(api, "7"):
        reasoning, message = response.output
        assert (reasoning.content[0].text, message.content[0].text) == ("hmm; right", "Sure; done")
        assert (response.status, response.usage.output_tokens) == ("completed", 8)


async def test_an_answer_cut_short_is_incomplete(api):
    for response in await both_ways(api, "1", max_output_tokens=2, top_logprobs=1):
        assert (response.output_text, response.status) == ("Oaks have", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert [score.token for score in response.output[0].content[0].logprobs] == [" Oaks", " have"]


async def test_a_call_and_its_result_make_a_round_trip(api, scripted):
    tools = [{"type": "function", **WEATHER}]
    for response in await both_ways(api, "9", tools=tools):
        (call,) = response.output
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    items = [
        *said([{"type": "input_text", "text": "a"}]),
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "hmm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        call.to_dict(),
        {"type": "function_call_output", "call_id": call.call_id, "output": "rain"},
    ]
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}}}
    await scripted.http.post("/v1/responses", json={"instructions": "be brief", "input": items, "text": text})
    (request,) = scripted.service.requests
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    assert request.prompts[0].messages == [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "a"},
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "hmm",
            "tool_calls": [{"id": call.call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "content": "rain", "tool_call_id": call.call_id},
    ]
    assert request.output_format == OutputFormat("json_schema", {"type": "object"})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1", "conversation": "conv_1"}, "conversation"),
        ({"background": True, "store": False}, "background"),
        ({"input": []}, "input"),
        ({"tools": [{"type": "file_search", "vector_store_ids": ["a"]}]}, "tools"),
        ({"input": [*said("a"), {"type": "compaction_trigger"}]}, "input[1]"),
        ({"input": [*said("a"), {"type": "configuration_update", "tools": {"add": []}}]}, "input[1].tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"input": [{"type": "item_reference"}]}, "input[0]"),
    ],
)
async def test_what_contradicts_itself_or_needs_a_hosted_tool_is_refused_by_name(api, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        await api.openai.responses.create(**{"model": "reciter", "input": "a", **fields})
    assert caught.value.param == param


async def test_prewarming_fills_the_cache_and_generates_nothing(api):
    text = "warm this up beforehand, please " * 3 + "1"
    for response in await both_ways(api, text, prompt_cache_options={"prewarm": True}):
        assert (response.status, response.output, response.usage.output_tokens) == ("completed", [], 0)
    assert response.usage.input_tokens_details.cached_tokens > 0


async def test_truncation_drops_the_oldest_turns_and_only_if_it_must(api):
    async def shown(items):
        body = {"input": items, "instructions": "x", "truncation": "auto", "temperature": 0, "explain": True}
        reply = await api.http.post("/v1/responses", json=body | {"max_output_tokens": 20})
        assert reply.json()["status"] == "completed"
        tokens = reply.json()["explanation"]["prompt_tokens"]
        count = await api.http.post("/v1/responses/input_tokens", json=body | {"max_output_tokens": 20})
        assert count.json() == {"object": "response.input_tokens", "input_tokens": len(tokens)}
        return [each["id"] for each in tokens], reply.headers.get("warning", "")

    def turn(letter):
        return [*said(letter * (CONTEXT // 3)), {"role": "assistant", "content": "b"}]

    kept = [*turn("q"), *turn("z"), *said("1")]
    expected, warning = await shown(kept)
    assert not warning
    ids, warning = await shown([*turn("j"), *turn("k"), *kept])
    assert ids == expected and "oldest 4 of 10" in warning
    reply = await api.http.post("/v1/responses", json={"input": "q" * CONTEXT, "truncation": "auto"})
    assert reply.json()["error"]["code"] == "context_length_exceeded"


async def test_a_response_states_the_sampling_that_was_used(scripted):
    service = scripted.service
    service.model = replace(service.model, sampling_defaults={"temperature": 0.6, "top_p": 0.9})
    response = (await scripted.http.post("/v1/responses", json={"input": "a", "top_p": 0.5})).json()
    assert (response["temperature"], response["top_p"]) == (0.6, 0.5)


async def test_a_broken_stream_fails_the_response_and_raises(scripted):
    scripted.service.script = [Delta(0, "a"), ServingError("unavailable", "the engine died")]
    seen = []
    async with with_clients(scripted) as api:
        with pytest.raises(openai.APIError, match="the engine died"):
            async for event in await api.openai.responses.create(model="scripted", input="a", stream=True):
                seen.append(event)
    assert (seen[-1].type, seen[-1].response.error.message) == ("response.failed", "the engine died")


async def test_an_update_replaces_the_requests_options(scripted):
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    update["text"] = {"format": {"type": "json_object"}}
    body = {"input": [update, *said("a")], "reasoning": {"effort": "low"}}
    await scripted.http.post("/v1/responses", json=body)
    (request,) = scripted.service.requests
    assert request.prompts[0].template_kwargs["reasoning_effort"] == "high"
    assert request.output_format == OutputFormat("json_object")
