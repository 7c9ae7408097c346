import random

from stopline.deployments.stop import Piece
from stopline.deployments.stop.strings import StopStrings, StringSet


def test_holds_exactly_the_longest_unfinished_stop():
    rng = random.Random(0)
    for _ in range(300):
        strings = ["".join(rng.choices("ab", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 4))]
        criterion, text = StopStrings(StringSet(strings)), ""
        for char in rng.choices("aabbc", k=20):
            text += char
            stop = criterion.feed(Piece(0, char))
            assert (stop and stop.stop_reason) == max(filter(text.endswith, strings), key=len, default=None)
            begun = [size for each in strings for size in range(len(each)) if text.endswith(each[:size])]
            assert criterion.num_held == max(begun)


def test_a_long_string_that_overlaps_itself():
    criterion = StopStrings(StringSet(["a" * 2000 + "b"]))
    assert criterion.feed(Piece(0, "a" * 5000 + "c" + "a" * 2001)) is None
    assert criterion.feed(Piece(0, "b!")).match_length == 2001
