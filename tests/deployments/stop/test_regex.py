import gc
import random
import re
import string
import tracemalloc

import pytest

from stopline.deployments.messages.errors import RequestError
from stopline.deployments.stop import Piece
from stopline.deployments.stop.regex import PatternSet, StopPatterns
from tests.support.answers import Script, chunks, outcome
from tests.support.naive_stops import pattern_start

ATOMS = ["a", "b", "A", " ", r"\n", ".", "[ab]", "[^a]", r"\w", r"\W", "é", "(?i:a)", "(?s:.)", r"(?a:\w)"]
ASSERTIONS = ["^", r"\A", "(?m:^)", r"\b", r"\B", "(?<=a)", "(?<!b )", r"(?<=\ba)", "(?<=(?<!a)b)", "(?<=^.)"]


def random_pattern(rng, depth=3):
    if depth == 0:
        return rng.choice(ASSERTIONS if rng.random() < 0.2 else ATOMS)
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,3}", "+?", "{2,}"])
    return rng.choice([left, left + right, left + right, f"(?:{left}|{right})", f"({left}){repeat}{right}"])


def test_agrees_with_the_standard_library():
    rng, num_matches = random.Random(0), 0
    for _ in range(800):
        pattern = random_pattern(rng)
        pattern += "(?s:.)" if re.search(r"\\[bB]", pattern) else ""
        try:
            patterns = PatternSet([pattern])
        except RequestError as error:
            assert re.search("empty string", str(error))
            continue
        for _ in range(2):
            criterion, text = StopPatterns(patterns), "".join(rng.choices("aabbA \né", k=9))
            for end, char in enumerate(text, 1):
                num_held, stop = criterion.num_held, criterion.feed(Piece(0, char))
                assert (stop and end - stop.match_length) == pattern_start(text, end, pattern), (
                    pattern,
                    text,
                )
                assert not stop or stop.match_length <= num_held + 1
                num_matches += bool(stop)
    assert num_matches > 1000


def test_a_final_assertion_agrees_with_the_standard_library():
    rng, num_matches = random.Random(0), 0
    for _ in range(300):
        pattern = (
            f"(?:{random_pattern(rng, 2)})" + rng.choice(ATOMS) + rng.choice([r"\b", r"\B", "(?m:$)", r"\Z"])
        )
        text = "".join(rng.choices("aabbA \né", k=9))
        searches = (re.search(f"{pattern}(?<=^(?s:.){{{end}}})", text) for end in range(1, 10))
        expected = next((match.span() for match in searches if match), None)
        criterion, found = StopPatterns(PatternSet([pattern])), None
        for end, char in [*enumerate(text, 1), (9, "")]:
            num_held, stop = (
                criterion.num_held,
                criterion.feed(Piece(0, char)) if char else criterion.finish(),
            )
            if stop:
                found = (end - stop.overshoot - stop.match_length, end - stop.overshoot)
                assert stop.match_length <= num_held
                break
        assert found == expected, (pattern, text)
        num_matches += bool(found)
    assert num_matches > 30


@pytest.mark.parametrize(
    ("patterns", "text", "expected"),
    [
        ([r"\d+"], "no 123", ("no ", r"\d+")),
        (["a+b"], "xaaab", ("x", "a+b")),
        (["abcd", "bc"], "abcd", ("a", "bc")),
        (["bc", "a.c"], "abcd", ("", "a.c")),
        (["a.", ".b"], "ab", ("", "a.")),
        ([r"(?<=[.!?])\s"], "One. Two", ("One.", r"(?<=[.!?])\s")),
        (["(?im)^user:"], "a user:\nUSER: b", ("a user:\n", "(?im)^user:")),
        ([r"\bcat\b"], "cats, a cat.", ("cats, a ", r"\bcat\b")),
        ([r"\.$"], "1.5 m.\nMore", ("1.5 m", r"\.$")),
        ([r"\d"], "٣", ("", r"\d")),
        (["(?x) a \\  b  # note"], "-a b", ("-", "(?x) a \\  b  # note")),
    ],
)
def test_the_match_that_ends_first_from_its_leftmost_start(patterns, text, expected):
    for tokens in ([text], list(text)):
        assert outcome(tokens, stops={"patterns": tuple(patterns)})[::2] == expected


def test_holds_back_only_what_may_become_a_match():
    assert chunks(["a 1", "2", "x 3", "45"], stops={"patterns": (r"\d{3}",)}) == ["a ", "", "12x ", ""]
    assert chunks(["b a", "\na", "c"], stops={"patterns": ("(?m)^ab",)}) == ["b a", "\n", "ac"]


@pytest.mark.parametrize(
    ("pattern", "says"),
    [
        ("(", "missing"),
        ("a*", "empty string"),
        ("a|", "empty string"),
        ("(?<=a)", "empty string"),
        ("a(?=b)", "looks ahead"),
        ("(?!b)a", "looks ahead"),
        (r"(?<=a\b) ", "looks ahead"),
        ("^$", "empty string"),
        (r"(a)\1", "back-references"),
        ("(a{100}){100}", "2500 parts"),
        (".{600}", "steps for one character"),
        ("(?i)(aA){300}", "steps for one character"),
        ("(?<=a.{600})b", "steps for one character"),
        ("(a?){300}b", "steps for one character"),
        ("a{99999999999999999999}", "too large"),
        ("a(){0,1000000000}", "2500 parts"),
        ("(" * 500 + "a" + ")" * 500, "nested too deeply"),
        ("(?i)" + "".join(f"[{chr(0x100 + each)}-\uffff]" for each in range(200)), "2500 parts"),
    ],
    ids=lambda value: value[:24],
)
def test_refusals(pattern, says):
    with pytest.raises(RequestError, match=says) as refusal:
        PatternSet(["fine", pattern])
    assert refusal.value.failure.field == "stop_regex"


def test_many_choices_get_less_room():
    script = Script(["a"])
    assert script.plan(script.job(n=2, stops={"patterns": (".{500}",)})).pending()
    assert script.plan(
        script.job(n=128, stops={"patterns": (r"(?im)^(user|question):\s", r"\d{3}")})
    ).pending()
    with pytest.raises(RequestError, match="the limit is 48"):
        script.plan(script.job(n=128, stops={"patterns": (".{500}",)}))


def test_plain_text_counts_for_little():
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=10)) for _ in range(200)]
    assert StopPatterns(PatternSet(["|".join(words)])).feed(Piece(0, f"a {words[-1]}")).match_length == 10


@pytest.mark.parametrize("pattern", ["(a+)+b", "(a|aa)*c", "(.*a){20}b", "((){1000000000}){1000000000}b"])
def test_patterns_that_make_backtracking_explode(pattern):
    assert StopPatterns(PatternSet([pattern])).feed(Piece(0, "a" * 5000)) is None


def test_a_pattern_with_countless_states_is_not_remembered_whole(monkeypatch):
    monkeypatch.setattr("stopline.deployments.stop.regex._MAX_REMEMBERED", 2000)
    criterion, text = (
        StopPatterns(PatternSet(["a[ab]{30}c"])),
        "".join(random.Random(0).choices("ab", k=1000)),
    )
    tracemalloc.start()
    criterion.feed(Piece(0, text))
    gc.collect()
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 150_000
    assert criterion.feed(Piece(0, "a" + "b" * 30 + "c")).match_length == 32
