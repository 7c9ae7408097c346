import pytest

from tests.support.answers import BOS, EOS, NOTE, PROMPT, Script, chunks, outcome

BRANCH = [" It", " is", " one", " branch", ".", "</s>", " junk"]
FOX = [bytes([byte]) for byte in "🦊".encode()]


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ({}, (" It is one branch.", "stop", None, 6)),
        ({"strings": ("",)}, (" It is one branch.", "stop", None, 6)),
        ({"strings": ("Branch", "Once It")}, (" It is one branch.", "stop", None, 6)),
        ({"strings": ("branch",)}, (" It is one ", "stop", "branch", 4)),
        ({"strings": ("bra",), "include_match": True}, (" It is one bra", "stop", "bra", 4)),
        ({"strings": (" branch", "ra")}, (" It is one b", "stop", "ra", 4)),
        ({"strings": ("ne", "s one")}, (" It i", "stop", "s one", 3)),
        ({"strings": (" ",)}, ("", "stop", " ", 1)),
        ({"strings": (".x",)}, (" It is one branch.", "stop", None, 6)),
        ({"strings": ("</s>",)}, (" It is one branch.", "stop", None, 6)),
        ({"strings": (".</s>",)}, (" It is one branch", "stop", ".</s>", 6)),
        ({"token_ids": (EOS,)}, (" It is one branch.", "stop", None, 6)),
        ({"token_ids": (6,), "include_match": True}, (" It is", "stop", 6, 3)),
        ({"token_sequences": ((5, 6),)}, (" It is one", "stop", 6, 3)),
        ({"strings": ("nch",), "patterns": (r"b\w",)}, (" It is one ", "stop", r"b\w", 4)),
    ],
)
def test_where_it_ends(stops, expected):
    assert outcome(BRANCH, stops=stops) == expected


def test_ignoring_eos_leaves_the_requests_own_stops():
    assert outcome(BRANCH, eos_token_ids=()) == (" It is one branch. junk", "length", None, 7)
    assert outcome(BRANCH, eos_token_ids=(), stops={"token_ids": (EOS,)})[1:] == ("stop", EOS, 6)
    assert outcome(BRANCH, eos_token_ids=(), stops={"strings": ("</s>",)})[1:] == ("stop", "</s>", 6)


def test_a_stop_on_the_last_allowed_token_is_a_stop():
    assert outcome(BRANCH, prompt={"max_tokens": 3}, stops={"strings": ("one",)})[1] == "stop"
    assert outcome(BRANCH, prompt={"max_tokens": 6})[1] == "stop"


@pytest.mark.parametrize(
    ("string", "shown", "expected"),
    [
        ("see it", False, " "),
        ("<|note|>", False, " see"),
        ("e<|note|> i", False, " se"),
        ("note", False, " see it"),
        ("note", True, " see<|"),
        ("see it", True, " see<|note|> it"),
    ],
)
def test_special_tokens(string, shown, expected):
    tokens = [" see", "<|note|>", " it", "</s>"]
    assert outcome(tokens, stops={"strings": (string,)}, skip_special_tokens=not shown)[0] == expected


def test_one_string_may_spell_a_token_that_another_passes_over():
    stops = {"strings": ("x<|note|>", "a<|note|>bc", "ab")}
    assert outcome(["a", "<|note|>", "b"], stops=stops) == ("", "stop", "ab", 3)


def test_an_included_match_does_not_show_a_hidden_token():
    stops = {"strings": ("<|note|>",), "include_match": True}
    assert outcome(["a", "<|note|>", "b"], stops=stops) == ("a", "stop", "<|note|>", 2)


def test_min_tokens_ignores_matches_that_it_completes_but_not_those_it_begins():
    early = {"min_tokens": 2}
    assert outcome(["a;", "b;", "c;"], sampling=early, stops={"strings": (";",)})[0] == "a;b;c"
    assert outcome(["a", "b;", ";c"], sampling=early, stops={"strings": (";;",)})[0] == "ab"
    assert outcome(["x", "aa", "a"], sampling=early, stops={"strings": ("aa",)})[0] == "xa"


def test_a_stream_holds_back_only_what_may_become_a_stop():
    tokens = [" ok E", "N", "d E", "ND", "!"]
    assert chunks(tokens, stops={"strings": ("END?",)}) == [" ok ", "", "ENd ", "", "END!"]
    assert chunks(tokens, stops={"strings": ("END?",), "include_match": True}) == tokens
    assert chunks(["a;", "b"], stops={"strings": (";",)}, sampling={"min_tokens": 1}) == ["a;", "b"]


def test_characters_are_whole():
    assert chunks(["a", *FOX]) == ["a", "", "", "", "🦊"]
    assert outcome([b"a" + FOX[0], FOX[1]])[0] == "a"
    assert outcome(["a", FOX[0], "</s>"])[0] == "a"
    assert outcome([b"\xff", FOX[0], "b"])[0] == "\ufffd\ufffdb"
    assert outcome([*FOX[:2], "<|note|>", *FOX[2:]])[0] == "🦊"


def test_the_answer_is_what_the_new_tokens_add_to_the_prompt():
    assert outcome([" It", " is"], prompt={"token_ids": [BOS]})[0] == "It is"
    assert outcome(["<|note|>", " It"], prompt={"token_ids": [BOS]})[0] == "It"
    assert outcome([" It"], prompt={"token_ids": [PROMPT, NOTE, NOTE, NOTE]})[0] == " It"
    script = Script([FOX[3], "!"])
    ends_inside = [PROMPT, *map(script.id_of, FOX[:3])]
    assert script.answer(script.job(prompt={"token_ids": ends_inside})).text == "🦊!"
