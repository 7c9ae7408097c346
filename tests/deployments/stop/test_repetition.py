import random
import re

import pytest

from stopline.deployments.stop import Piece
from stopline.deployments.stop.repetition import Repetition
from tests.support.answers import outcome
from tests.support.naive_stops import repeats_at_end

DEFAULTS = {"criteria": ({"type": "repetition"},)}


def test_equals_the_definition_however_often_it_is_forked():
    rng = random.Random(0)
    for _ in range(200):
        repeats, token_ids = rng.randint(2, 4), rng.choices(range(rng.randint(2, 3)), k=30)
        criterion = Repetition(repeats, max_block=3)
        for count, token_id in enumerate(token_ids, 1):
            criterion.fork().feed(Piece(0, ""))
            criterion = criterion.fork()
            expected = repeats_at_end(token_ids[:count][-3 * repeats :], repeats)
            assert bool(criterion.feed(Piece(token_id, ""))) == expected


@pytest.mark.parametrize(
    "text",
    [
        "-" * 100,
        "| --- " * 12 + "|\n" + "| | | | |\n" * 6,
        "".join(f"{number}. Item\n" for number in range(200)),
        "".join(f"| {number} | yes | yes | yes |\n" for number in range(100)),
        str([0] * 40),
    ],
    ids=["rule", "empty table", "list", "table", "zeros"],
)
def test_defaults_leave_ordinary_text_alone(text):
    assert outcome([*re.findall(r" ?\w+| ?\W", text), "</s>"], stops=DEFAULTS)[:2] == (text, "stop")


@pytest.mark.parametrize(("block", "num_tokens"), [(1, 128), (7, 128), (100, 500)])
def test_defaults_end_a_loop(block, num_tokens):
    tokens = [f" {each % block}" for each in range(600)]
    assert outcome(tokens, stops=DEFAULTS) == (
        "".join(tokens[:num_tokens]),
        "length",
        "repetition",
        num_tokens,
    )


@pytest.mark.parametrize("arguments", [{"repeats": 2**64 - 1}, {"repeats": 2, "min_span": 2**64 - 1}])
def test_counts_beyond_any_answer_are_never_reached(arguments):
    criterion = Repetition(**arguments)
    assert not any(criterion.feed(Piece(7, "")) for _ in range(600))
