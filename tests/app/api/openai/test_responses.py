import json

import openai
import pytest

from stopline.deployments.messages import OutputFormat
from tests.support.api import WEATHER, said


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
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
    ],
)
async def test_what_needs_state_or_a_hosted_tool_is_refused_by_name(api, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        await api.openai.responses.create(**{"model": "reciter", "input": "a", **fields})
    assert caught.value.param == param
