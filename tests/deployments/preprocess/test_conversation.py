"""No history is refused, or loses a part, for want of something in the template."""

import re

import pytest

from stopline.deployments.messages import ChatPrompt
from tests.support.dialects import Speaker, read_template, speaker
from tests.support.families import FAMILIES, PARAMETERS

TEMPLATES = [*(each.template for each in FAMILIES.values()), "gemma", "phi4_mini", "deepseek_r1_distill"]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(number, arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"id": f"call_{number:024}", "type": "function", "function": function}


def result(number, content):
    return turn("tool", content, tool_call_id=f"call_{number:024}")


HISTORY = [
    turn("system", "Rule1"),
    turn("system", "Rule2"),
    turn("assistant", "Greeting"),
    turn("user", "Ask1"),
    turn("user", "Ask2"),
    turn("assistant", tool_calls=[call(1, {"zip": "Zip1"}), call(2, {"zip": "Zip2"})]),
    result(2, "Result2"),
    result(1, "Result1"),
    turn("user", "Ask3"),
    turn("assistant", tool_calls=[call(3, '{"zip": "Cut')]),
    result(3, "Result3"),
    turn("assistant", "Reply1"),
    turn("system", "Rule3"),
    turn("user", "Ask4"),
]


def render(template, messages):
    return speaker(template).render(ChatPrompt(messages=messages, tools=TOOLS))


@pytest.mark.parametrize("template", TEMPLATES)
def test_an_awkward_history_is_shown_whole_and_in_order(template):
    prompt = render(template, HISTORY)
    for order in (
        "Rule1 Rule2",
        "Greeting Ask1 Ask2 Zip1 Result1 Result2 Ask3 Cut Result3 Reply1 Ask4",
        "Zip1 Zip2 Result2",
        "Rule3",
    ):
        assert re.search(".*".join(order.split()), prompt, re.DOTALL), (order, prompt)


@pytest.mark.parametrize("template", ["listed", "labelled", "llama3_1", "smollm2"])
def test_a_longer_history_begins_with_the_same_prompt(template):
    shorter = render(template, HISTORY[3:8]).partition("Result2")[0]
    assert render(template, HISTORY[3:]).startswith(shorter)


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "parts", "gemma4"])
def test_the_reasoning_and_words_before_a_call_stay_before_it(template):
    calling = turn("assistant", "Words", reasoning_content="Thought", tool_calls=[call(1, {"zip": "Zip1"})])
    prompt = render(template, [turn("user", "Ask1"), calling, result(1, "Result1")])
    assert re.search("Ask1.*Thought.*Words.*Zip1.*Result1", prompt, re.DOTALL)


@pytest.mark.parametrize(("asked", "used"), [("high", "xhigh"), ("minimal", "low")])
def test_an_effort_that_the_template_refuses_becomes_the_nearest(asked, used):
    def prepare(effort):
        prompt = ChatPrompt(messages=[turn("user", "Ask1")], template_kwargs={"reasoning_effort": effort})
        return speaker("qwen3_8").prepare(prompt)

    fitted, plain = prepare(asked), prepare(used)
    assert fitted.prompts[0].token_ids == plain.prompts[0].token_ids
    assert repr(used) in fitted.warnings[0] and not plain.warnings


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    ("messages", "order"),
    [
        (HISTORY[:1], "Rule1"),
        (HISTORY[:1] + HISTORY[5:8], "Rule1 Zip1 Result1"),
        (HISTORY[6:9], "Result2 Result1 Ask3"),
    ],
)
def test_a_trimmed_history_is_shown_whole(template, messages, order):
    assert re.search(".*".join(order.split()), render(template, messages), re.DOTALL)


def test_a_template_that_loops_over_the_tools_serves_a_request_without_any():
    model = Speaker("{% for tool in tools %}{% endfor %}" + read_template("labelled"))
    assert "Ask1" in model.render(ChatPrompt(messages=HISTORY[3:4]))


def test_past_calls_go_to_the_template_for_tools_even_when_none_are_offered():
    named = [
        {"name": "default", "template": read_template("smollm2")},
        {"name": "tool_use", "template": read_template("qwen2_5")},
    ]
    model = Speaker(read_template("qwen2_5"), files={"tokenizer_config.json": {"chat_template": named}})
    assert "Zip1" in model.render(ChatPrompt(messages=HISTORY[3:8]))
