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


def make_value(chance, depth):
    size = range(chance.randrange(6))
    match chance.randrange(4) if depth else 0:
        case 0:
            return chance.choice([None, True, -1.5e30, 2**63, 'a,"[{\\é', ""])
        case 1:
            return [chance.choice([None, 0.5, 123456]) for _ in size for _ in size]
        case 2:
            return [make_value(chance, depth - 1) for _ in size]
    return {f"{key},]": make_value(chance, depth - 1) for key in size}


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


def test_no_piece_of_many_tools_or_ids_is_large(monkeypatch):
    sizes, decode_piece = [], decoding._decode_piece
    monkeypatch.setattr(decoding, "_decode_piece", lambda data: sizes.append(len(data)) or decode_piece(data))
    body = {"tools": [{"name": "t"}] * 300, "inputs": [{"data": [1000] * 300}]}
    assert parse_json(json.dumps(body).encode(), Limits()) == body
    assert max(sizes) < 20
