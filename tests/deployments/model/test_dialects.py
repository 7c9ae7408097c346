"""What is learnt from a template, seen through the real stages and the engine's rules."""

import json
import random

import jsonschema_rs
import pytest

from stopline.app.cli.doctor import check_model
from stopline.deployments.messages import ChatPrompt, OutputFormat, Sampling, Stops, TextPrompt
from stopline.deployments.messages.errors import RequestError
from tests.support.api import said
from tests.support.dialects import Refused, Speaker, read_template, speaker, summary
from tests.support.families import ARGUMENTS, FAMILIES, PARAMETERS

THINKERS = [name for name, family in FAMILIES.items() if family.thought]
CALLED = [("weather", json.dumps(ARGUMENTS))]


def ask(parameters=PARAMETERS, strict=False, **fields):
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": strict}}
    defaults = {"messages": said("Weather?"), "tools": [tool], "template_kwargs": {"enable_thinking": True}}
    return ChatPrompt(**defaults | fields)


def invent(call="", reply="{{ m.content }}"):
    """A template of no family. `f` is a call's function."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|role|>{{ m.role }}:"
        "{{ '«so»' + m.reasoning_content + '«/so»' if m.reasoning_content }}"
        f"{{% if m.content and m.role == 'assistant' %}}{reply}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}<|stop|>{{% endfor %}}"
        "{{ '<|role|>assistant:' if add_generation_prompt }}"
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_under_auto_only_strict_tools_are_constrained(name):
    family = FAMILIES[name]
    model, text = speaker(family.template), family.thought.format("Hm.") + family.call
    assert summary(model.say(ask(strict=True), text))[1:] == ("", CALLED, "tool_calls")
    assert (
        model.say(ask(strict=True), family.thought.format("") + family.reply.format("a < b")).text == "a < b"
    )
    wrong = text.replace("days", "weeks")
    with pytest.raises(Refused):
        model.say(ask(strict=True), wrong)
    if name != "SmolLM2":
        assert "weeks" in model.say(ask(), wrong).tool_calls[0].arguments


@pytest.mark.parametrize("name", ["Qwen3.5", "GLM-4.6", "Ministral 3"])
def test_markers_need_not_be_special_tokens(name):
    family = FAMILIES[name]
    answer = speaker(family.template, "added").say(
        ask(strict=True), family.thought.format("Hm.") + family.call
    )
    assert summary(answer) == ("Hm.", "", CALLED, "tool_calls")


@pytest.mark.parametrize("name", THINKERS)
def test_stops_formats_and_bad_words_skip_the_reasoning(name):
    family = FAMILIES[name]
    model, prompt = speaker(family.template), ask(tools=[])
    text = family.thought.format("Easy sum; ok") + family.reply.format("4;5")
    stopped = model.say(prompt, text, stops=Stops(strings=(";", "final")))
    assert summary(stopped) == ("Easy sum; ok", "4", [], "stop")
    rules = {"output_format": OutputFormat("regex", r"\d;\d"), "sampling": Sampling(bad_words=("sum",))}
    assert model.say(prompt, text, **rules).text == "4;5"
    with pytest.raises(Refused):
        model.say(prompt, text.replace("4;5", "4;x"), **rules)


@pytest.mark.parametrize("name", THINKERS)
def test_a_budget_closes_the_reasoning(name):
    family = FAMILIES[name]
    model = speaker(family.template)
    opening, [letter] = (
        model.vocabulary.encode(family.thought.partition("{}")[0]),
        model.vocabulary.encode("a"),
    )

    def ramble(allowed, made):
        return opening[len(made)] if len(made) < len(opening) else letter if letter in allowed else allowed[0]

    answer = model.generate(ask(tools=[]), ramble, max_reasoning_tokens=5, max_tokens=60)
    assert (set(answer.reasoning), set(answer.text)) == ({"a"}, {"a"})
    assert len(answer.reasoning) <= 5


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_is_not_passed_off_as_whole(name):
    family = FAMILIES[name]
    model, text = speaker(family.template), family.thought.format("Hm.") + family.call
    answer = model.say(ask(), text, max_tokens=len(model.vocabulary.encode(text.partition("150")[0])))
    assert (answer.text, answer.finish.reason) == ("", "length")
    assert json.dumps(ARGUMENTS).startswith(answer.tool_calls[0].arguments)


RICH = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["a", 2]},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "size": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    },
    "required": ["mode", "spots"],
    "additionalProperties": False,
    "$defs": {
        "spot": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}, "tag": {"type": "string", "maxLength": 2}},
            "required": ["on"],
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("template", ["qwen3_coder", "glm4moe", "gemma4", "typed", "lfm2_v2", "gptoss"])
def test_whatever_a_grammar_allows_reads_back_as_a_valid_call(template):
    model, chance = speaker(template), random.Random(0)
    prompt = ask(RICH, tool_choice="required", forced_tool="weather")
    for _ in range(4):
        answer = model.generate(prompt, lambda allowed, made: chance.choice(allowed), max_reasoning_tokens=0)
        assert (answer.text, answer.finish.reason) == ("", "tool_calls")
        jsonschema_rs.validate(RICH, json.loads(answer.tool_calls[0].arguments))


def test_what_xml_cannot_enforce_is_named_and_checked():
    schema = {"properties": {"host": {"type": "string", "format": "ipv6"}}}
    job = speaker("qwen3_coder").prepare(ask(schema, strict=True))
    assert "'weather'" in job.warnings[0] and "format of 'host'" in job.warnings[0]
    assert list(job.prompts[0].checks.calls) == ["weather"]


@pytest.mark.parametrize(
    "spelling",
    [{"$ref": "#/definitions/zip"}, {"$ref": "#zip"}, {"type": "string", "nullable": True}, {"const": "150"}],
)
def test_a_bare_value_has_its_type_however_the_schema_spells_it(spelling):
    schema = {"properties": {"zip": spelling}, "definitions": {"zip": {"$anchor": "zip", "type": "string"}}}
    answer = speaker("qwen3_coder").say(ask(schema), FAMILIES["Qwen3-Coder"].call)
    assert summary(answer)[2] == CALLED


@pytest.mark.parametrize(
    ("template", "text", "content", "arguments"),
    [
        ("llama3_1", "[weather(days=1), weather(zip='a')]", "", [{"days": 1}, {"zip": "a"}]),
        ("llama3_1", "[other(x=1)]", "[other(x=1)]", []),
        ("smollm2", f'[{{"name": "weather", "arguments": {CALLED[0][1]}}}]', "", [ARGUMENTS]),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.weather"
            "<|channel|>commentary json<|message|>{}<|call|>",
            "Wait.",
            [{}],
        ),
        (
            "qwen3_coder",
            "So.\n\n<tool_call>\n<function=weather>\n<parameter=zip>\n a</parameter>b\n\n</parameter>\n"
            "<parameter=days>\nsoon\n</parameter>\n</function>\n</tool_call>",
            "So.",
            [{"zip": " a</parameter>b\n", "days": "soon"}],
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=weather>\n<parameter=more>\n[1 2]\n</parameter>\n"
            "</function>\n</tool_call>",
            "",
            [{"more": "[1 2]"}],
        ),
    ],
)
def test_what_models_write_besides(template, text, content, arguments):
    answer = speaker(template).say(ask(), text)
    assert (answer.text, [json.loads(call.arguments) for call in answer.tool_calls]) == (content, arguments)


@pytest.mark.parametrize(
    ("call", "written"),
    [
        ("<<go {{ f.name }}>>{{ f.arguments | tojson }}<</go>>", f"<<go weather>>{CALLED[0][1]}<</go>>"),
        (
            "⟦do:{{ f.name }}⟧{% for k, v in f.arguments.items() %}"
            "⟦set:{{ k }}⟧{{ v if v is string else v | tojson }}⟦/set⟧{% endfor %}⟦/do⟧",
            "⟦do:weather⟧⟦set:days⟧2⟦/set⟧⟦set:zip⟧150⟦/set⟧⟦/do⟧",
        ),
    ],
)
def test_an_invented_dialect_is_learnt(call, written):
    model = Speaker(invent(call))
    assert summary(model.say(ask(), f"«so»Hm.«/so»Well.{written}")) == ("Hm.", "Well.", CALLED, "tool_calls")
    assert summary(model.say(ask(tool_choice="required"), written))[2] == CALLED


@pytest.mark.parametrize("markers", ["special", "plain"])
def test_markers_around_the_content_are_no_part_of_it(markers):
    model = Speaker(invent("<go>{{ f | tojson }}</go>", "<say>{{ m.content }}</say>"), markers)
    text = f'«so»Hm.«/so»<say>Well.</say><go>{{"name": "weather", "arguments": {CALLED[0][1]}}}</go><|stop|>'
    assert summary(model.say(ask(), text)) == ("Hm.", "Well.", CALLED, "tool_calls")


def test_calls_that_do_not_read_back_are_refused():
    template = invent("<go>{{ f.name }}({{ f.arguments | tojson | replace('&', '&amp;') }})")
    model = Speaker(template)
    with pytest.raises(RequestError, match=r"does not read back.*chat_template"):
        model.prepare(ask())
    assert model.say(ask(tools=[]), "Hello").text == "Hello"
    assert "does not read back" in dict(check_model(model.config))["Tool calls"].text


def test_a_response_template_speaks_for_a_chat_template_that_is_silent():
    fields = {
        "reasoning_content": {"open": "(hm)", "close_pattern": r"\(so\)\s*", "content": "text"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    }
    shipped = {"response_template": {"start_anchor": "<|im_start|>assistant\n", "fields": fields}}
    model = Speaker(read_template("smollm2"), files={"tokenizer_config.json": shipped})
    assert "<use function_name>" in model.render(ask())
    answer = model.say(ask(), f"(hm)Hm.(so)<use weather>{CALLED[0][1]}</use>")
    assert summary(answer) == ("Hm.", "", CALLED, "tool_calls")


def test_doctor_shows_the_dialect():
    lines = "\n".join(finding.text for _, finding in check_model(speaker("gptoss").config))
    assert "<|call|>, <|return|>" in lines and "to=functions.weather" in lines


@pytest.mark.parametrize(("is_used", "temperature"), [(True, 0.6), (False, 1.0)])
def test_the_models_sampling_defaults_fill_only_what_was_not_sent(is_used, temperature):
    files = {"generation_config.json": {"temperature": 0.6, "top_k": 20}}
    model = Speaker("", files=files, use_generation_config=is_used)
    sampling = model.prepare(TextPrompt("a"), unsent_sampling=("temperature", "top_p")).sampling
    assert sampling == Sampling(temperature=temperature)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"v": {"type": "integer", "enum": ["1"]}}, "required": ["v"]},
        {"required": ["v"], "additionalProperties": False},
    ],
)
def test_a_schema_that_nothing_fits_leaves_the_turn_possible(schema):
    model = speaker("qwen3")
    assert "'weather'" in model.prepare(ask(schema, strict=True)).warnings[0]
    assert model.say(ask(schema, strict=True), "Hello").text == "Hello"


@pytest.mark.parametrize("strict", [False, True])
def test_an_xml_call_needs_no_outer_tag(strict):
    text = "So.\n\n" + FAMILIES["Qwen3-Coder"].call.removeprefix("<tool_call>\n")
    assert summary(speaker("qwen3_coder").say(ask(strict=strict), text))[1:] == ("So.", CALLED, "tool_calls")
