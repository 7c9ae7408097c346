import json

import openai
import pytest

from tests.support.api import WEATHER, said

TOOLS = [{"type": "function", "function": WEATHER}]


async def both_ways(api, messages, **fields):
    """The whole reply, and what the client puts together from the stream."""
    fields = {"model": "reciter", "messages": messages, "temperature": 0, **fields}
    whole = await api.openai.chat.completions.create(**fields)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options = {"include_usage": True}
    async for chunk in await api.openai.chat.completions.create(
        **fields, stream=True, stream_options=options
    ):
        state.handle_chunk(chunk)
    return whole, state.current_completion_snapshot


async def prompt_of(scripted, messages, **fields):
    reply = await scripted.http.post("/v1/chat/completions", json={"messages": messages, **fields})
    assert reply.status_code == 200, reply.text
    return scripted.service.requests[-1].prompts[0]


async def test_each_choice_has_its_role_and_text(api):
    for reply in await both_ways(api, said("1"), n=2, max_completion_tokens=2, max_tokens=9):
        shown = [(c.message.role, c.message.content, c.finish_reason) for c in reply.choices]
        assert shown == [("assistant", "Oaks have", "length")] * 2
        assert reply.usage.completion_tokens == 4


async def test_reasoning_is_apart_and_stops_skip_it(api):
    for reply in await both_ways(api, said("7"), stop=";"):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("hmm; right", "Sure")
        assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens


async def test_a_tool_call_comes_back(api):
    for reply in await both_ways(api, said("9"), tools=TOOLS):
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})


async def test_logprobs_carry_the_bytes_of_split_characters(api):
    for reply in await both_ways(api, said("5"), logprobs=True, top_logprobs=2, max_tokens=5):
        scores = reply.choices[0].logprobs.content
        assert bytes(byte for score in scores for byte in score.bytes).decode() == " cat🐈"
        assert [top.token for top in scores[0].top_logprobs] == [" cat", " else"]


async def test_a_continued_message_keeps_its_leading_space(api):
    messages = [*said("a"), {"role": "assistant", "content": "2"}]
    for reply in await both_ways(api, messages, stop="\n", extra_body={"continue_final_message": True}):
        assert reply.choices[0].message.content == " first line"


async def test_a_choice_of_texts_is_enforced(api):
    for reply in await both_ways(api, said("1"), extra_body={"guided_choice": ["elm"]}):
        assert reply.choices[0].message.content == "elm"


async def test_messages_reach_the_template_in_its_form(scripted):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "audio": None, "annotations": []},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    ]
    prompt = await prompt_of(scripted, messages, reasoning_effort="none", chat_template_kwargs={"a": 1})
    call["function"]["arguments"] = {"city": "Oslo"}
    assert prompt.messages == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        messages[2],
    ]
    assert prompt.template_kwargs == {"a": 1, "reasoning_effort": "none", "enable_thinking": False}


async def test_tool_choice_forces_or_narrows_the_tools(scripted):
    clock = {"type": "function", "function": {"name": "clock"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [clock]}}
    forced = await prompt_of(scripted, said("a"), tools=[*TOOLS, clock], tool_choice=clock)
    narrowed = await prompt_of(scripted, said("a"), tools=[*TOOLS, clock], tool_choice=allowed)
    assert (forced.tools, forced.tool_choice, forced.forced_tool) == ([*TOOLS, clock], "required", "clock")
    assert (narrowed.tools, narrowed.tool_choice, narrowed.forced_tool) == ([clock], "auto", None)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": said([{"type": "input_audio"}])}, "messages[0].content[0].type"),
    ],
)
async def test_a_refusal_names_its_field(scripted, fields, param):
    reply = await scripted.http.post("/v1/chat/completions", json={"messages": said("a"), **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
