import itertools
import json
import random

import pytest

from stopline.deployments.messages import Delta
from stopline.deployments.model.dialect.reading.parser import CallParser
from tests.support.answers import calls_in

CALL = '{"name": "f", "arguments": {"a": 1}}'
LLAMA_CALL = CALL.replace("arguments", "parameters")
F = ("f", '{"a": 1}')


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def parse(tool_format, chunks, **options):
    parser, whole = CallParser(calls_in(tool_format, **options)), Delta(0)
    for chunk in [*chunks, None]:
        text, calls = parser.finish() if chunk is None else parser.feed(chunk)
        whole.extend(Delta(0, text, tool_calls=calls))
    assert [call.index for call in whole.tool_calls] == list(range(len({c.id for c in whole.tool_calls})))
    calls = [(call.name, call.arguments) for call in whole.tool_calls]
    return whole.text, calls, parser.num_complete_calls, parser.in_call


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        ("hermes", f"One moment. {tagged(CALL)}\n{tagged(CALL)}\nDone", "One moment. Done", [F, F]),
        ("hermes", tagged('{"arguments": {"a": 1}, "name": "f"}'), "", [F]),
        ("hermes", tagged('{"name": "f"}'), "", [("f", "{}")]),
        ("hermes", tagged(r'{"name": "f", "arguments": "{\"a\": 1}"}'), "", [F]),
        ("hermes", tagged('{"name": "f", "arguments": {"a": 1}, "id": "x"}'), "", [F]),
        ("hermes", tagged(CALL + "}"), "", [F]),
        ("hermes", tagged(CALL[:-1]), "", [F]),
        ("hermes", f"<tool_call>{CALL}</tool_", "", [F]),
        ("hermes", f"<tool_call><tool_call>{CALL}", "<tool_call>", [F]),
        ("llama3", LLAMA_CALL, "", [F]),
        ("llama3", f"Sure.<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}\n{CALL} Done", "Sure.Done", [F, F, F]),
        ("llama3", '{"type": "function", "parameters": {"a": 1}, "name": "f"}', "", [F]),
        ("llama3", "<|python_tag|>print(1)", "print(1)", []),
        ("hermes", f"Wait.\n<tool_call>[{CALL}, {CALL}]</tool_call>", "Wait.", [F, F]),
        ("llama3", "[f(a=1), f( a = 1, )]", "", [F, F]),
        ("llama3", "<|python_tag|>[f()]", "", [("f", "{}")]),
        ("llama3", "[f(a=((1, 2), (3,), ()), b=1)]", "", [("f", '{"a": [[1, 2], [3], []], "b": 1}')]),
        ("llama3", "[f(a='', b='''it's\n\\t''.''')]", "", [("f", """{"a": "", "b": "it's\\n\\t''."}""")]),
        (
            "llama3",
            r"[f(a='it\'s \xe9\d', b=[True, None,])]",
            "",
            [("f", r"""{"a": "it's \u00e9\\d", "b": [true, null]}""")],
        ),
    ],
)
def test_calls(tool_format, text, content, calls):
    assert parse(tool_format, [text]) == parse(tool_format, text) == (content, calls, len(calls), False)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        ("hermes", "a < b, <tool_cal"),
        ("hermes", CALL),
        ("hermes", tagged("not json")),
        ("hermes", tagged('{"arguments": {"a": 1}}')),
        ("hermes", tagged('{"arguments": {a}, "name": "f"}')),
        ("hermes", tagged('{"name": 3, "arguments": {}}')),
        ("hermes", tagged('{"name": "", "arguments": {}}')),
        ("hermes", tagged(r'{"name": "\ud800", "arguments": {}}')),
        ("hermes", '<tool_call>{"name": "f'),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("llama3", ' {"name": "Ada"} '),
        ("llama3", f"For example {LLAMA_CALL}"),
        ("llama3", "{}"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", "[g(a=1)]"),
        ("llama3", "[f(x)](https://example.org)"),
    ],
)
def test_anything_else_is_content(tool_format, text):
    assert parse(tool_format, [text]) == parse(tool_format, text) == (text, [], 0, False)


def test_arguments_stream_and_content_is_not_held():
    parser = CallParser(calls_in("hermes"))
    assert parser.feed("a <") == ("a ", [])
    assert parser.feed("b") == ("<b", [])
    _, [first] = parser.feed('<tool_call>{"name": "f", "arguments": {"a')
    assert (first.name, first.arguments, parser.in_call) == ("f", '{"a', True)
    _, [rest] = parser.feed('": 1}}')
    assert (rest.id, rest.arguments, parser.in_call, parser.num_complete_calls) == (None, '": 1}', False, 1)


def test_a_call_cut_short_or_left_unclosed_is_not_complete():
    assert parse("hermes", f"<tool_call>{CALL[:-3]}") == ("", [("f", '{"a": ')], 0, True)
    assert parse("hermes", f"<tool_call>{CALL[:-2]}</tool_call>") == ("", [("f", '{"a": 1')], 0, False)


@pytest.mark.parametrize(
    ("text", "calls", "is_cut"),
    [
        ("[f(a=12", [("f", '{"a": 12')], True),
        ("[f(a=(1))]", [("f", '{"a": [1')], False),
        ("[f(a=1+2), f(a=1)]", [("f", '{"a": 1+2'), F], False),
    ],
)
def test_the_rest_of_broken_arguments_is_not_content(text, calls, is_cut):
    assert parse("llama3", [text]) == parse("llama3", text) == ("", calls, len(calls) - 1, is_cut)


def test_without_parallel_calls_only_the_first_is_kept():
    assert parse("hermes", tagged(CALL) * 2, is_parallel=False)[:2] == ("", [F])


AWKWARD = ["</tool_call>", "<tool_call>", "<|python_tag|>", '"', "\\", "}", "{", "你", "\n"]
FRAGMENTS = [
    *AWKWARD,
    *(CALL, tagged(CALL), CALL[:-3], '{"name": "f"', '{"arguments": {}', ', "name": "g"'),
    *("<tool", "</", " ", ";", "x"),
]


def random_value(chance, scalars, containers, depth=2):
    if not depth or chance.random() < 0.4:
        return chance.choice(scalars)
    items = [random_value(chance, scalars, containers, depth - 1) for _ in range(chance.randrange(4))]
    return chance.choice(containers)(items)


def test_any_arguments_come_back_unchanged():
    chance = random.Random(0)

    def as_object(items):
        return {chance.choice(AWKWARD): each for each in items}

    for _ in range(100):
        values = [random_value(chance, [*AWKWARD, 0, -(2**70)], [list, as_object]) for _ in range(6)]
        all_arguments = [as_object(chance.sample(values, count)) for count in chance.choices(range(4), k=3)]
        members = [chance.sample([("name", "f"), ("arguments", each)], 2) for each in all_arguments]
        bodies = [json.dumps(dict(each)) for each in members]
        expected = ("", [("f", json.dumps(arguments)) for arguments in all_arguments], len(bodies), False)
        assert parse("hermes", "\n".join(map(tagged, bodies))) == expected
        assert parse("llama3", "; ".join(bodies)) == expected


def test_any_python_value_comes_back_as_json():
    chance = random.Random(0)
    for _ in range(100):
        quotes = ["".join(chance.choices("'\"a", k=length)) for length in range(6)]
        value = random_value(chance, AWKWARD + quotes, [list, tuple])
        _, [(_, arguments)], num_complete, _ = parse("llama3", f"[f(a={value!r})]")
        assert (json.loads(arguments), num_complete) == (json.loads(json.dumps({"a": value})), 1)


@pytest.mark.parametrize("tool_format", ["hermes", "llama3"])
def test_the_split_does_not_matter(tool_format):
    chance = random.Random(0)
    for _ in range(200):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randrange(11)))
        cuts = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(8)))
        chunks = [text[a:b] for a, b in itertools.pairwise([0, *cuts, None])]
        assert parse(tool_format, chunks) == parse(tool_format, text) == parse(tool_format, [text]), chunks
