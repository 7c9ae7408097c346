"""Walks each grammar with the engine's own matcher, to see which answers it lets through."""

import functools
import json
import re

import pytest

from stopline.deployments.engine.logits.grammar import compile_grammar, make_tokenizer
from stopline.deployments.messages import ChatPrompt, OutputFormat
from stopline.deployments.messages.dialect import Dialect
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from stopline.deployments.preprocess.calls.lark import json_spacing
from stopline.deployments.preprocess.grammar.writer import GrammarWriter
from tests.support.answers import calls_in

MARKERS = ["<|python_tag|>", "<tool_call>", "</tool_call>"]
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}},
    "required": ["city"],
    "$defs": {"name": {"type": "string"}},
}
TOOLS = [{"function": {"name": "weather", "parameters": CITY}}, {"function": {"name": "wait"}}]
WEATHER, WAIT = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "wait", "arguments": {}}'


class Model:
    def __init__(self, special_ids):
        pieces = [*(bytes([byte]) for byte in range(256)), *map(str.encode, MARKERS)]
        vocabulary = Vocabulary(pieces, frozenset(special_ids), strips_first_space=False)
        self._vocabulary = vocabulary
        self.writer = GrammarWriter(vocabulary, Dialect())
        self._tokenizer = make_tokenizer(vocabulary, len(pieces))

    def allows(self, grammar, text):
        matcher = compile_grammar(self._tokenizer, grammar)
        for part in re.split(f"({'|'.join(map(re.escape, MARKERS))})", text):
            for token_id in [256 + MARKERS.index(part)] if part in MARKERS else part.encode():
                if not matcher.compute_bitmask()[token_id // 8] >> token_id % 8 & 1:
                    return False
                matcher.consume_token(token_id)
        return matcher.is_accepting()

    def with_tools(self, tool_format, answer=None, **fields):
        dialect = Dialect(syntaxes=calls_in(tool_format).syntaxes, call_tokens=tuple(MARKERS))
        chat = ChatPrompt(messages=[], tools=TOOLS, **fields)
        grammar = GrammarWriter(self._vocabulary, dialect).for_tools(chat, {"weather", "wait"}, answer)
        return functools.partial(self.allows, grammar)


MODEL = Model([256])


def tagged(*bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        (
            "json_object",
            None,
            ["{}", ' {"a": [1, 2]}'],
            ["[]", "{} "],
        ),
        (
            "json_object",
            None,
            ['{"a": 1}'],
            ['{"a":' + " " * 30 + "1}", "{" + "\n" * 30 + "}", "\n" * 9 + "{}"],
        ),
        ("json_schema", CITY, ['{"city": "北京"}'], ["{}", '{"city": 1}']),
        ("regex", r"^\d{2}/[a-z]+$", ["12/ab"], ["12/", " 12/a", "١٢/a"]),
        ("choice", ["no", "not sure", 'é"\\\n\x7f🐈'], ["no", "not sure", 'é"\\\n\x7f🐈'], ["not", ""]),
        ("grammar", 'start: "a" start? "b"', ["aabb"], ["aab"]),
        ("grammar", '\ufeffroot ::= "a" digit\r\ndigit ::= [0-9]\r\n', ["a1"], ["a"]),
    ],
)
def test_formats(kind, value, good, bad):
    grammar = MODEL.writer.for_format(OutputFormat(kind, value))
    assert [text for text in good + bad if MODEL.allows(grammar, text)] == good


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        ("json_schema", {"type": "thing"}, "thing"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ("json_schema", [], "must be an object"),
        ("regex", "(", "regex"),
        ("regex", "(?=a)", "look-around"),
        ("choice", [], "at least one"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: R0\n" + "".join(f'R{i}: "a" R{i + 1}\n' for i in range(12000)), "too deeply"),
        ("grammar", "hello", "neither Lark"),
        ("grammar", "start: " + "(" * 9999 + '"a"' + ")" * 9999, "cannot be enforced"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_formats_say_why(kind, value, reason):
    with pytest.raises(RequestError, match=reason) as caught:
        MODEL.writer.for_format(OutputFormat(kind, value))
    assert caught.value.failure.field == "response_format"


@pytest.mark.parametrize("model", [MODEL, Model([257, 258])], ids=["plain markers", "special markers"])
def test_required_hermes_calls(model):
    allows = model.with_tools("hermes", tool_choice="required")
    assert allows(tagged(WEATHER)) and allows("\n\n" + tagged(WAIT, WEATHER))
    wrong = [
        WEATHER.replace("weather", "wait"),
        WAIT.replace("wait", "weather"),
        WAIT.replace("wait", "other"),
    ]
    assert not any(map(allows, ["", "Hello", *map(tagged, wrong)]))


def test_required_llama_calls():
    allows, call = (
        MODEL.with_tools("llama3", tool_choice="required"),
        WEATHER.replace("arguments", "parameters"),
    )
    assert allows(call) and allows(f"<|python_tag|>{call}; {call}")
    assert not allows(WEATHER)


@pytest.mark.parametrize("fields", [{"parallel_tool_calls": False}, {"forced_tool": "weather"}])
def test_one_call_only(fields):
    allows = MODEL.with_tools("hermes", tool_choice="required", **fields)
    assert allows(tagged(WEATHER)) and not allows(tagged(WEATHER, WEATHER))
    assert allows(tagged(WAIT)) is ("forced_tool" not in fields)


@pytest.mark.parametrize(
    ("tool_format", "call"),
    [("hermes", tagged(WAIT)), ("llama3", "<|python_tag|>" + WAIT.replace("arguments", "parameters"))],
)
def test_a_format_leaves_room_for_a_call(tool_format, call):
    allows = MODEL.with_tools(tool_format, OutputFormat("json_object"))
    assert allows(call) and allows('{"name": "Ada"}') and not allows("Hello")
    with pytest.raises(RequestError, match="cannot be combined"):
        MODEL.with_tools(tool_format, OutputFormat("grammar", 'start: "a"'))


@pytest.mark.skipif("whitespace_pattern" not in json_spacing(), reason="this llguidance has fixed spacing")
@pytest.mark.parametrize("style", [{"indent": 4}, {"separators": ",:"}])
def test_json_may_be_indented_or_compact(style):
    grammar = MODEL.writer.for_format(OutputFormat("json_object"))
    assert MODEL.allows(grammar, json.dumps({"a": {"b": [1, 2]}}, **style))


def test_dictated_text_is_split_as_the_model_splits_it():
    words = [b"ex", b"expl", b"planation"]
    splits = {"\x02explanation": [2, 256, 258], "\x02expl": [2, 257]}
    vocabulary = Vocabulary(
        [*(bytes([byte]) for byte in range(256)), *words],
        frozenset(),
        strips_first_space=False,
        encode=lambda text: splits.get(text, list(text.encode())),
    )
    matcher = compile_grammar(make_tokenizer(vocabulary, 259), 'start: "explanation"')
    assert matcher.compute_ff_tokens() == [256, 258]
