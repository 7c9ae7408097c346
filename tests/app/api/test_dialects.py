"""A tool loop in each family's dialect, through the SDKs, with our own reply sent back as history."""

import json
import re

import pytest

from tests.support.answers import join
from tests.support.api import ScriptedService, said, serving, with_clients
from tests.support.dialects import speaker
from tests.support.families import ARGUMENTS, FAMILIES, PARAMETERS

WEATHER = {"name": "weather", "description": "The weather."}


class Speaking(ScriptedService):
    """Its model writes `text`, and closes any reasoning that the prompt has opened."""

    async def generate(self, request):
        self.prompt = self.speaker.render(request.prompts[0])
        closer = self.speaker.info.dialect.markers.reasoning_close
        is_open = self.speaker.prepare(request.prompts[0]).prompts[0].reasoning.is_open
        text = closer * (is_open and closer not in self.text) + self.text
        deltas = self.speaker.stream(request, self.speaker.reciting(text))
        for delta in deltas if request.stream else [join(deltas)]:
            yield delta


# Each takes a turn, adds it and any results to the history, and returns the reasoning, content and calls.


async def chat(api, history, choice, stream):
    named = {"type": "function", "function": {"name": "weather"}}
    fields = {
        "model": "scripted",
        "messages": history,
        "tools": [{"type": "function", "function": WEATHER | {"parameters": PARAMETERS}}],
        "tool_choice": named if choice == "named" else choice,
        "reasoning_effort": "low",
    }
    if stream:
        async with api.openai.chat.completions.stream(**fields) as events:
            reply = await events.get_final_completion()
    else:
        reply = await api.openai.chat.completions.create(**fields)
    message = reply.choices[0].message
    calls = message.tool_calls or []
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    history += [
        message.to_dict(),
        *({"role": "tool", "tool_call_id": c.id, "content": "Sleet"} for c in calls),
    ]
    read = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return getattr(message, "reasoning_content", ""), message.content or "", read


async def responses(api, history, choice, stream):
    fields = {
        "model": "scripted",
        "input": history,
        "tools": [{"type": "function", "parameters": PARAMETERS} | WEATHER],
        "tool_choice": {"type": "function", "name": "weather"} if choice == "named" else choice,
        "reasoning": {"effort": "low"},
    }
    reply = await api.openai.responses.create(**fields, stream=stream)
    if stream:
        reply = [event async for event in reply][-1].response
    calls = [item for item in reply.output if item.type == "function_call"]
    history += [item.to_dict() for item in reply.output]
    history += [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"} for call in calls
    ]
    reasoning = "".join(
        part.text for item in reply.output if item.type == "reasoning" for part in item.content
    )
    return reasoning, reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls]


async def messages(api, history, choice, stream):
    choices = {
        "auto": {"type": "auto"},
        "required": {"type": "any"},
        "named": {"type": "tool", "name": "weather"},
    }
    fields = {
        "model": "scripted",
        "max_tokens": 2048,
        "messages": history,
        "tools": [WEATHER | {"input_schema": PARAMETERS}],
        "tool_choice": choices[choice],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    if stream:
        async with api.anthropic.messages.stream(**fields) as events:
            reply = await events.get_final_message()
    else:
        reply = await api.anthropic.messages.create(**fields)
    calls = [block for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sleet"} for call in calls]
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    reasoning, text = (
        "".join(getattr(block, key, "") for block in reply.content) for key in ("thinking", "text")
    )
    return reasoning, text, [(call.name, call.input) for call in calls]


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_tool_loop(name):
    family, service = FAMILIES[name], Speaking()
    service.speaker = speaker(family.template)
    thought, choices = "Ask." * bool(family.thought), ["auto", "required", "named"]
    async with serving(service) as served, with_clients(served) as api:
        for number, take_turn in enumerate([chat, responses, messages], list(FAMILIES).index(name)):
            history, stream = said("Weather?"), number % 2 == 0
            service.text = family.thought.format("Ask.") + family.call
            called = await take_turn(api, history, choices[(number + list(FAMILIES).index(name)) % 3], stream)
            assert called == (thought, "", [("weather", ARGUMENTS)])

            service.text = family.reply.format("Cold.")
            assert await take_turn(api, history, "auto", stream) == ("", "Cold.", [])
            assert re.search("Weather.*weather.*150.*Sleet", service.prompt, re.DOTALL)
