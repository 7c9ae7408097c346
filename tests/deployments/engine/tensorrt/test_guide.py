"""Each family's turns, under the grammar and the tokenizer that the library's guided decoding would have."""

from types import SimpleNamespace

import pytest

from stopline.deployments.engine.tensorrt.sampling.guided import GuidedDecoding, read_tokenizer
from stopline.deployments.messages import ChatPrompt, OutputFormat
from stopline.deployments.messages.config import StopConfig
from stopline.deployments.postprocess.answers.planner import Planner
from tests.support.api import said
from tests.support.dialects import speaker
from tests.support.families import FAMILIES, PARAMETERS

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS, "strict": True}}]
# As their makers ship them, these tokenizers have markers that are added but not special.
ADDED = ("Qwen3", "Qwen3.5", "GLM-4.6", "DeepSeek V3.1")


class Turn:
    def __init__(self, name, choice=None, **fields):
        self._speaker = model = speaker(FAMILIES[name].template, *["added"] * (name in ADDED))
        switch = {model.info.dialect.thinking_switch: True}
        tools = {"tools": TOOLS, "tool_choice": choice} if choice else {}
        prompt = ChatPrompt(messages=said("Weather?"), template_kwargs=switch, **tools)
        self._request = (
            Planner(model.vocabulary, StopConfig()).plan(model.prepare(prompt, **fields)).pending()[0]
        )
        spec = SimpleNamespace(model=model.config, vocab_size=model.info.vocab_size)
        guide = GuidedDecoding(read_tokenizer(spec, *model.vocabulary.encode("</s>")))
        self._matcher = guide.compile(guide.write(self._request))
        assert not self._matcher.is_error(), self._matcher.get_error()

    def allows(self, text):
        matcher = self._matcher.deep_copy()
        for token_id in self._speaker.vocabulary.encode(text + "</s>"):
            if not matcher.compute_logit_bias()[token_id]:
                return False
            if token_id in self._request.ending_ids:
                return matcher.is_accepting()  # as `NativeSampling` asks
            matcher.consume_token(token_id)
        raise AssertionError("no ending id")


@pytest.mark.parametrize("name", FAMILIES)
def test_calls_are_enforced_natively_after_free_reasoning(name):
    family = FAMILIES[name]
    thought, reply = family.thought.format("Ask {it}."), family.reply.format("Sleet.")
    for choice in ("auto", "required"):
        turn = Turn(name, choice)
        assert turn.allows(thought + family.call), choice
        assert not turn.allows(thought + family.call.replace("days", "weeks")), choice
        assert turn.allows(thought + reply) == (choice == "auto"), choice


@pytest.mark.parametrize("name", ["Qwen3", "gpt-oss", "Gemma 4", "Ministral 3"])
def test_a_format_holds_inside_the_familys_frame(name):
    family, turn = FAMILIES[name], Turn(name, output_format=OutputFormat("regex", "[0-9]+"))
    thought = family.thought.format("Count.")
    assert turn.allows(thought + family.reply.format("42"))
    assert not turn.allows(thought + family.reply.format("many"))


def test_a_framed_model_may_speak_before_it_calls_or_answers_but_not_beside_a_format():
    family = FAMILIES["gpt-oss"]
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    turn, answer = Turn("gpt-oss", "auto"), family.reply.format("42")
    assert turn.allows(preamble + family.call)
    assert turn.allows(preamble + family.thought.format("Hm.") + answer)
    assert not Turn("gpt-oss", output_format=OutputFormat("regex", "[0-9]+")).allows(preamble + answer)


@pytest.mark.parametrize("name", ADDED)
def test_our_own_rules_take_the_same_grammar_where_markers_are_ordinary_text(name):
    family = FAMILIES[name]
    model = speaker(family.template, "added")
    switch = {model.info.dialect.thinking_switch: True}
    for choice in ("auto", "required"):
        prompt = ChatPrompt(
            messages=said("Weather?"), template_kwargs=switch, tools=TOOLS, tool_choice=choice
        )
        answer = model.say(prompt, family.thought.format("Ask.") + family.call)
        assert [call.name for call in answer.tool_calls] == ["weather"]
