import anthropic
import pytest

from stopline.deployments.messages import Delta, Finish, ToolCallDelta
from tests.support.api import END, WEATHER, events, said
from tests.support.reciter import CONTEXT

TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]


async def both_ways(api, messages, max_tokens=20, **fields):
    fields |= {"model": "reciter", "messages": messages, "max_tokens": max_tokens}
    fields["extra_body"] = {"temperature": 0}
    whole = await api.anthropic.messages.create(**fields)
    async with api.anthropic.messages.stream(**fields) as stream:
        return whole, await stream.get_final_message()


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "Oaks have a branch or two here.", "end_turn", None),
        ({"max_tokens": 2}, "Oaks have", "max_tokens", None),
        ({"stop_sequences": ["two", "branch"]}, "Oaks have a ", "stop_sequence", "branch"),
        ({"stop_sequences": ["Oaks"]}, "", "stop_sequence", "Oaks"),
    ],
)
async def test_a_message_says_why_it_ended(api, fields, text, reason, sequence):
    for message in await both_ways(api, said("1"), **fields):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
            text,
            reason,
            sequence,
        )


async def test_usage_agrees_with_count_tokens(api):
    system = [
        {"type": "text", "text": "long enough to be cached " * 3, "cache_control": {"type": "ephemeral"}}
    ]
    count = await api.anthropic.messages.count_tokens(model="reciter", system=system, messages=said("2"))
    for message in await both_ways(api, said("2"), system=system):
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count.input_tokens
        assert message.usage.output_tokens == 4
    assert message.usage.cache_read_input_tokens > 0


async def test_reasoning_is_a_thinking_block(api):
    for message in await both_ways(api, said("7"), thinking={"type": "enabled", "budget_tokens": 1024}):
        assert (message.content[0].thinking, message.content[1].text) == ("hmm; right", "Sure; done")


async def test_a_last_assistant_message_is_continued(api):
    for message in await both_ways(api, [*said("a"), {"role": "assistant", "content": "3"}]):
        assert message.content[0].text == " Well hello, yes please"


async def test_a_call_and_its_result_make_a_round_trip(api, scripted):
    for message in await both_ways(api, said("9"), tools=TOOLS):
        (call,) = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "rain"}]}
    messages = [
        {"role": "assistant", "content": [call.to_dict()]},
        *said([result, {"type": "text", "text": "so?"}]),
    ]
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    await scripted.http.post(
        "/v1/messages", json={"messages": messages, "tools": TOOLS, "tool_choice": choice}
    )
    prompt = scripted.service.requests[0].prompts[0]
    assert prompt.messages[0]["tool_calls"][0]["function"] == {
        "name": "weather",
        "arguments": {"city": "Oslo"},
    }
    assert prompt.messages[1:] == [{"role": "tool", "content": "rain", "tool_call_id": call.id}, *said("so?")]
    assert (prompt.tool_choice, prompt.forced_tool, prompt.parallel_tool_calls) == (
        "required",
        "weather",
        False,
    )


async def test_a_call_cut_short_is_no_tool_use(api):
    for message in await both_ways(api, said("9"), tools=TOOLS, max_tokens=3):
        assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


async def test_a_call_under_way_ends_before_the_text_that_came_with_it(scripted):
    scripted.service.script = [
        Delta(0, tool_calls=[ToolCallDelta(0, "{", "c0", "a")]),
        Delta(0, "and", tool_calls=[ToolCallDelta(0, "}"), ToolCallDelta(1, "{}", "c1", "b")]),
        END,
    ]
    reply = await scripted.http.post("/v1/messages", json={"messages": said("a"), "stream": True})
    start, *rest = events(reply.text)
    parts = [(e["index"], *e["delta"].values()) for e in rest if e["type"] == "content_block_delta"]
    assert start["message"]["usage"]["input_tokens"] == 1
    assert [(index, part) for index, _, part in parts] == [(0, "{"), (0, "}"), (1, "and"), (2, "{}")]


async def test_no_tokens_only_warm_the_cache(api):
    for message in await both_ways(api, said("keep this one for later, please " * 3), max_tokens=0):
        assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert message.usage.cache_read_input_tokens > 0


@pytest.mark.parametrize(("max_tokens", "reason"), [(99, "model_context_window_exceeded"), (4, "max_tokens")])
async def test_a_full_context_is_told_from_the_token_limit(scripted, max_tokens, reason):
    size = scripted.service.model.max_seq_len - 4
    finish = Finish(reason="length", prompt_tokens=size, completion_tokens=4)
    scripted.service.script = [Delta(0, "a", finish=finish)]
    reply = await scripted.http.post("/v1/messages", json={"messages": said("a"), "max_tokens": max_tokens})
    assert reply.json()["stop_reason"] == reason


async def test_omitted_thinking_is_hidden_from_the_client_but_not_from_the_next_turn(api, scripted):
    for message in await both_ways(api, said("7"), thinking={"type": "adaptive", "display": "omitted"}):
        assert (message.content[0].thinking, message.content[1].text) == ("", "Sure; done")
        turn = message.model_dump(include={"role", "content"}, warnings=False)
        await scripted.http.post("/v1/messages", json={"messages": [*said("7"), turn, *said("a")]})
        assert scripted.service.requests[-1].prompts[0].messages[1]["reasoning_content"] == "hmm; right"


async def test_a_failed_result_is_an_error_and_may_be_thought_about(scripted):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "no", "status": "failed"}
    for content in ([result], "a"):
        body = {"messages": said(content), "thinking": {"type": "between_tools"}}
        await scripted.http.post("/v1/messages", json=body)
    after_tool, after_user = (request.prompts[0] for request in scripted.service.requests)
    assert after_tool.messages[0]["content"] == "Error: no"
    assert [each.template_kwargs["enable_thinking"] for each in (after_tool, after_user)] == [True, False]


async def test_a_system_turn_may_be_cleared_or_only_set_the_effort(scripted):
    old, new = ({"role": "system", "content": text, "clear_at": "next_user_message"} for text in "xy")
    effort = {"role": "system", "output_config": {"effort": "low"}}
    await scripted.http.post("/v1/messages", json={"messages": [*said("a"), old, *said("b"), new, effort]})
    prompt = scripted.service.requests[0].prompts[0]
    assert [each["content"] for each in prompt.messages] == ["a", "b", "y"]
    assert prompt.template_kwargs["reasoning_effort"] == "low"


async def test_the_client_can_read_the_list_of_models(api):
    model = (await api.anthropic.models.list()).data[0]
    assert (model.type, model.display_name, model.max_input_tokens) == ("model", "reciter", CONTEXT)
    assert model.created_at.tzinfo


async def test_errors_have_anthropics_shape(api):
    with pytest.raises(anthropic.NotFoundError) as caught:
        await api.anthropic.messages.create(model="other", max_tokens=1, messages=said("a"))
    assert caught.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="image"):
        await api.anthropic.messages.create(model="reciter", max_tokens=1, messages=said([{"type": "image"}]))


async def test_a_prompt_too_long_to_count_is_refused_with_the_context_length(api):
    reply = await api.http.post("/v1/messages", json={"messages": said("a" * 2**17), "stream": True})
    assert reply.status_code == 400
    assert f"context length is {CONTEXT}" in reply.json()["error"]["message"]
