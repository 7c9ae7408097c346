"""A body decoded in pieces is the body decoded whole."""

import json
import random

import pytest

from stopline.app.api.http import decoding
from stopline.app.api.http.body import parse_json
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", 8)
    monkeypatch.setattr(decoding, "FEW_VALUES", 0)


def make_value(chance, depth):
    size = range(chance.randrange(6))
    match chance.randrange(4) if depth else 0:
        case 0:
            return chance.choice([None, True, -1.5e30, 2**63, 'a,"[{:\\é', "\\", ""])
        case 1:
            return [chance.choice([None, 0.5, 123456]) for _ in size for _ in size]
        case 2:
            return [make_value(chance, depth - 1) for _ in size]
    return {f"{key},]:": make_value(chance, depth - 1) for key in size}


def test_any_value_comes_back():
    chance = random.Random(0)
    for _ in range(300):
        value = {"a": make_value(chance, 5)}
        assert (
            parse_json(b" " + json.dumps(value, indent=chance.choice([None, 1])).encode(), Limits()) == value
        )


@pytest.mark.parametrize("last", [b"", b"NaN", b"1e999", b"1" * 30, b'"\\ud800"', b'"\xff"', b"1 2", b"01"])
def test_what_is_refused_whole_is_refused_in_pieces(last):
    with pytest.raises(RequestError):
        parse_json(b'{"a": [1000000000, 1000000000, %b]}' % last, Limits())


def test_white_space_and_the_deepest_nesting_come_back():
    text = b'{"a" : [ %b ] , "b" : %b1, 2%b }  ' % (b" " * 20, b"[" * 199, b"]" * 199)
    assert parse_json(text, Limits(max_nesting=200)) == json.loads(text)


@pytest.mark.parametrize(
    "value",
    [
        [{"name": "t"}] * 300,
        [{"data": [1000] * 300}],
        [{"data": [[1000] * 300] * 3}],
        [[], *[1000] * 300, "a"],
        {"a": {"b": {"c": {"d": [[[[1000] * 300]]]}}}},
        dict.fromkeys(map(str, range(300)), 1),
    ],
    ids=["tools", "tensor", "rows", "mixed", "deep", "logit_bias"],
)
def test_no_piece_of_many_values_is_large(value, monkeypatch):
    sizes, decode_piece = [], decoding._decode_piece
    monkeypatch.setattr(decoding, "_decode_piece", lambda data: sizes.append(len(data)) or decode_piece(data))
    assert parse_json(json.dumps({"a": value}).encode(), Limits()) == {"a": value}
    assert max(sizes) < 20
