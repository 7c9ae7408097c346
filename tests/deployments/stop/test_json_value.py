import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopline.deployments.stop import Piece
from stopline.deployments.stop.json_value import JsonValue
from tests.support.answers import outcome

STOPS = {"criteria": ({"type": "json"},)}
TEXTS = st.text('[]{}"\\,:1é\n', max_size=6)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS


def containers(values):
    return st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=3)


def end_of(text):
    stop = JsonValue().feed(Piece(0, text))
    return stop and len(text) - stop.overshoot


@given(containers(st.recursive(SCALARS, containers, max_leaves=8)), st.sampled_from([None, 1]), st.booleans())
def test_ends_just_after_any_value(value, indent, ensure_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)
    assert end_of(text + "]} [1]") == len(text)


@pytest.mark.parametrize(
    "prose",
    [
        *("[see 1] ", "{name} ", 'He said "hi ', "```json\n", "] } ", "{", "[see ", '["it ', '{"a" ', "42 "),
        *(
            "[1,] ",
            "[01] ",
            "[1 2] ",
            "[1} ",
            '{"a"} ',
            '{"a":1,} ',
            '["\\x"] ',
            '["\\u12"] ',
            '["\n"] ',
            "[tru] ",
        ),
    ],
)
def test_prose_before_the_value(prose):
    text = prose + '{"k": [1, "}"]}'
    for tokens in ([text + " more"], [*text, " more"]):
        assert outcome(tokens, stops=STOPS)[:3] == (text, "stop", "json")


def test_a_value_within_min_tokens_is_passed_by():
    assert outcome(["[1]", " [2", "] x"], stops=STOPS, sampling={"min_tokens": 1})[0] == "[1] [2]"


def test_deep_nesting_needs_no_recursion():
    assert end_of("[" * 5000 + "]" * 5001) == 10_000


def test_a_fork_goes_its_own_way():
    criterion = JsonValue()
    criterion.feed(Piece(0, "[[1"))
    assert criterion.fork().feed(Piece(0, "x]")) is None
    assert criterion.fork().feed(Piece(0, "]]"))
    assert criterion.feed(Piece(0, "]")) is None
