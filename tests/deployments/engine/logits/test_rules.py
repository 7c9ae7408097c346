"""Each rule on a small vocabulary in which any text can be split in many ways."""

import json
import math
import random
import shutil

import jsonschema
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from transformers import RepetitionPenaltyLogitsProcessor

from stopline.deployments.engine.logits import rules as rules_module
from stopline.deployments.engine.logits.pieces import PieceIndex
from stopline.deployments.engine.logits.rules import RuleFactory
from stopline.deployments.messages import Reasoning
from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.model.tokenizer.vocabulary import Vocabulary
from tests.support.paged_model import make_request
from tests.support.reciter import PIECES as RECITER_PIECES

SPECIALS = ["</s>", "<|end|>", "<aside>", "<tool_call>"]
WORDS = ["cat", " cat", "category", "ca", "at", "tc", "a t", "猫", "猫a", '{"', '":', "true", "\n\n"]
TAGS = ["<think>", "</think>", " <", "</", "think", ">\n", ">cat"]
PIECES = [
    *map(str.encode, SPECIALS),
    *(bytes([byte]) for byte in range(256)),
    *map(str.encode, WORDS + TAGS),
    b"\xe7\x8c",  # the start of 猫
    b"\xabc",  # its end, and a letter
]
VOCAB_SIZE = len(PIECES) + 3  # an embedding with spare rows
EOS, END, ASIDE, TOOL_CALL = range(4)
VOCABULARY = Vocabulary(PIECES, frozenset(range(4)), strips_first_space=False)


def ids(*pieces):
    return [PIECES.index(piece if isinstance(piece, bytes) else piece.encode()) for piece in pieces]


@pytest.fixture(scope="module")
def build():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rules_module, "load_vocabulary", lambda *_, **__: VOCABULARY)
        factory = RuleFactory(ModelConfig(), VOCAB_SIZE)

        def build(*answer, prompt_ids=(EOS,), ending_ids=(EOS, END), **fields):
            return factory.build(
                make_request(prompt_ids, output_ids=ids(*answer), ending_ids=ending_ids, **fields)
            )

        yield build


def edit(rules, logits=None):
    logits = torch.zeros(VOCAB_SIZE) if logits is None else logits.clone()
    rules.apply(logits)
    return logits


def allowed(rules):
    return set(edit(rules).isfinite().nonzero()[:, 0].tolist())


def banned(rules):
    return set(range(VOCAB_SIZE)) - allowed(rules)


def test_plain_requests_have_no_rules_and_id_rules_need_no_vocabulary():
    factory = RuleFactory(ModelConfig(model="/no/such/model"), VOCAB_SIZE)
    plain = make_request([1], top_p=0.5, logprobs=3, ending_ids=(0,), reasoning=Reasoning(is_open=True))
    by_ids = make_request([1], min_tokens=2, ending_ids=(0,), bad_token_sequences=((4,),))
    assert factory.build(plain) is None
    assert banned(factory.build(by_ids)) == {0, 4}
    assert not factory.is_slow(plain)
    assert not factory.is_slow(by_ids)


def test_a_folders_vocabulary_is_the_one_that_it_had_at_the_start(reciter, tmp_path):
    folder = shutil.copytree(reciter, tmp_path / "model")
    factory = RuleFactory(ModelConfig(model=str(folder)), len(RECITER_PIECES))
    shutil.rmtree(folder)
    edits = factory.build(make_request([1], bad_words=("tick",))).describe()
    assert edits.forbids(RECITER_PIECES.index("▁tick"))


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"prompt_ids": [VOCAB_SIZE]}, "prompt"),
        ({"ending_ids": (-1,)}, "stop_token_ids"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ({"bad_token_sequences": ((1, 2**40),)}, "bad_words"),
        ({"grammar": "start: missing"}, "response_format"),
    ],
)
def test_a_refusal_names_its_field(build, fields, name):
    with pytest.raises(RequestError) as caught:
        build(**fields)
    assert caught.value.failure.field == name


def test_min_tokens_masks_the_endings_for_exactly_that_many_tokens(build):
    rules = build("a", min_tokens=2, logit_bias={EOS: 1e30})
    assert banned(rules) == {EOS, END}
    rules.advance(9)
    assert banned(rules) == set()


def test_repetition_counts_the_prompt_as_transformers_does(build):
    logits = torch.linspace(-3, 3, VOCAB_SIZE)
    rules = build("a", "cat", "cat", prompt_ids=[5, 5, 200], repetition_penalty=1.3)
    history = torch.tensor([[5, 5, 200, *ids("a", "cat", "cat")]])
    expected = RepetitionPenaltyLogitsProcessor(1.3)(history, logits[None])[0]
    torch.testing.assert_close(edit(rules, logits), expected)


def test_presence_and_frequency_count_only_the_answer(build):
    a, b, c = ids("a", "b", "c")
    fields = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {b: 2}}
    assert edit(build(prompt_ids=[c], **fields))[[a, b, c]].tolist() == [0, 2, 0]
    assert edit(build(*"abaa", prompt_ids=[c], **fields))[[a, b, c]].tolist() == [-1.25, 1.25, 0]


@pytest.mark.parametrize("penalty", [5e-324, 1e308])
@pytest.mark.parametrize("shift", [-1e308, 1e308])
def test_extreme_shifts_leave_the_logits_finite(build, penalty, shift):
    bias = dict.fromkeys(ids(*"ab"), shift)
    rules = build(*"aacc", logit_bias=bias, repetition_penalty=penalty, frequency_penalty=shift)
    assert edit(rules).isfinite().all()


def test_a_bad_token_sequence_bans_its_last_id_after_the_rest(build):
    sequences = ((), tuple(ids("x")), tuple(ids(*"abc")), tuple(ids(*"bd")))
    assert banned(build("b", prompt_ids=ids("a"), bad_token_sequences=sequences)) == set(ids(*"xd"))
    assert banned(build(*"aab", bad_token_sequences=sequences)) == set(ids(*"xcd"))


BYTES = st.lists(st.sampled_from([b"a", b"aaaa", b"b", b"\x00", b"\xff"]), max_size=6).map(b"".join)
TEXTS = BYTES.map(lambda text: text.replace(b"\xff", b""))


@given(st.lists(BYTES, min_size=1, max_size=30), TEXTS, st.lists(TEXTS.filter(bool), min_size=1))
def test_the_index_agrees_with_a_scan(pieces, beginning, rests):
    index = PieceIndex(pieces)
    assert index.containing(rests[0]) == [i for i, piece in enumerate(pieces) if rests[0] in piece]
    groups = index.completing(beginning, sorted({beginning, *(beginning + rest for rest in rests)}))
    found = sorted(token_id for group in groups for token_id in group)
    assert found == [i for i, piece in enumerate(pieces) if piece.startswith(tuple(rests))]


@given(
    words=st.lists(st.text("cat 猫>", min_size=1, max_size=4), min_size=1, max_size=4),
    answer=st.lists(st.sampled_from([*"cat ", *WORDS[:9], *PIECES[-2:], b"\xe7", "<aside>"]), max_size=5),
    skip_special_tokens=st.booleans(),
)
def test_bad_words_ban_exactly_the_tokens_that_complete_one(build, words, answer, skip_special_tokens):
    def spell(token_id):
        adds_nothing = token_id in (EOS, END) or (skip_special_tokens and token_id in (ASIDE, TOOL_CALL))
        return b"" if adds_nothing else VOCABULARY.piece(token_id)

    text = b"".join(map(spell, ids(*answer)))
    expected = {
        token_id
        for token_id in range(VOCAB_SIZE)
        for word in map(str.encode, words)
        if word in text[max(0, len(text) - len(word) + 1) :] + spell(token_id)
    }
    assert banned(build(*answer, bad_words=tuple(words), skip_special_tokens=skip_special_tokens)) == expected


def test_white_space_that_the_answer_drops_is_no_part_of_a_bad_word(build):
    fields = {"bad_words": (" c", "\n", " t", "</s>"), "strips_leading_space": True}
    assert banned(build(**fields)) == banned(build("\n", " ", **fields)) == {EOS, *ids("a t", ">\n")}
    assert set(ids(" cat", "\n", "c")) <= banned(build(" ", "x", " ", **fields))


def test_a_bad_word_that_spells_a_special_token_bans_it(build):
    assert banned(build(bad_words=("<aside>", "</s>", "call"))) == {ASIDE, EOS}


def test_banning_the_replacement_character_bans_invalid_bytes(build):
    assert set(ids(b"\x80", b"\xabc")) <= banned(build(bad_words=("\ufffd",)))
    after_half = allowed(build(b"\xe7\x8c", bad_words=("\ufffd",)))
    assert after_half == set(ids(b"\xabc", *(bytes([byte]) for byte in range(0x80, 0xC0))))


def regex(pattern):
    return LLMatcher.grammar_from_regex(pattern)


def test_any_ending_id_may_end_a_grammar_but_only_where_it_is_complete(build):
    grammar = regex("[xy]{2,3}")
    assert allowed(build("x", grammar=grammar)) == set(ids(*"xy"))
    assert allowed(build(*"xy", grammar=grammar)) == {EOS, END, *ids(*"xy")}
    assert allowed(build(*"xyx", grammar=grammar)) == {EOS, END}
    assert not build(*"xyx", grammar=grammar).is_complete


def test_without_ending_ids_a_grammar_is_complete_once_nothing_may_follow(build):
    rules = build(*"xy", grammar=regex("[xy]{2,3}"), ending_ids=())
    assert not rules.is_complete
    rules.advance(*ids("x"))
    assert rules.is_complete


def test_a_grammar_does_not_end_an_answer_short_of_min_tokens(build):
    fields = {"grammar": regex("xy"), "ending_ids": ()}
    assert build(*"xy", min_tokens=2, **fields).is_complete
    short = build(*"xy", min_tokens=3, **fields)
    assert not short.is_complete and not allowed(short)


def test_a_long_literal_is_written_whole_in_its_longest_pieces(build):
    pieces = ["category", "猫a", "x", " cat"] * 40
    literal = f'"{"".join(pieces)}"'
    rules = build(grammar=f"start: {literal} <[{TOOL_CALL}]> {literal} /[xy]/")
    for token_id in ids(*pieces, "<tool_call>", *pieces):
        assert token_id in allowed(rules)
        rules.advance(token_id)
    assert allowed(rules) == set(ids(*"xy"))


@pytest.mark.parametrize("reference", ["<tool_call>", f"<[{TOOL_CALL}]>"])
def test_grammars_name_special_tokens_which_free_text_excludes(build, reference):
    grammar = LLMatcher.grammar_from_lark(f"start: {reference} /.+/")
    assert allowed(build(grammar=grammar)) == {TOOL_CALL}
    assert {*range(4), *range(len(PIECES), VOCAB_SIZE)} <= banned(build("<tool_call>", grammar=grammar))


@pytest.mark.parametrize("seed", range(10))
def test_random_choices_within_a_schema_and_bad_words_are_valid(build, seed):
    properties = {"猫": {"type": "string", "maxLength": 6}, "category": {"type": "boolean"}}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema({"type": "object", **schema})
    rules, rng, answer = build(grammar=grammar, bad_words=("  ", "f")), random.Random(seed), []
    while (token_id := rng.choice(sorted(allowed(rules)))) not in (EOS, END):
        answer.append(token_id)
        rules.advance(token_id)
    value = json.loads(VOCABULARY.decode(answer))
    jsonschema.validate(value, schema)
    assert value["category"] is True


MAY_THINK, THINKING = Reasoning(is_open=False), Reasoning(is_open=True)
OPENINGS = [["<think>"], [" <", "think", ">\n"], [*"<think>"]]
CLOSINGS = [["</think>"], ["<", "</", "think", ">\n"], [*"</th", "<aside>", *"ink>"]]


@pytest.mark.parametrize("closing", CLOSINGS)
@pytest.mark.parametrize(
    ("opening", "fields"),
    [
        (["<think>"], {"grammar": regex("[xy]")}),
        (["<think>"], {"bad_words": ("cat", "think", "<")}),
        *((opening, {"bad_words": ("cat", ">")}) for opening in OPENINGS),
    ],
)
def test_constraints_wait_for_the_end_of_the_reasoning(build, opening, closing, fields):
    rules = build(reasoning=MAY_THINK, strips_leading_space=True, **fields)
    for token_id in ids(*opening, "cat", *closing, "\n\n"):
        assert token_id in allowed(rules)
        rules.advance(token_id)
    assert allowed(rules) == allowed(build(**fields))


@pytest.mark.parametrize("fields", [{"grammar": regex("[xy]")}, {"bad_words": ("\n",)}])
def test_white_space_that_is_kept_after_the_reasoning_is_constrained(build, fields):
    assert set(ids(">\n")) <= banned(build("</", "think", reasoning=THINKING, **fields))
    assert allowed(build("</think>", reasoning=THINKING, **fields)) == allowed(build(**fields))


@pytest.mark.parametrize("fields", [{"grammar": regex("[xy]")}, {"bad_words": ("<",)}])
def test_a_model_is_never_led_into_reasoning_by_part_of_the_tag(build, fields):
    assert allowed(build(reasoning=MAY_THINK, **fields)) == allowed(build(**fields)) | set(ids("<think>"))


def test_an_answer_may_begin_like_the_tag(build):
    assert allowed(build(*"<td", reasoning=MAY_THINK, grammar=regex("<t[dr]"))) == {EOS, END}


def test_a_tag_later_in_the_answer_opens_nothing(build):
    assert set(ids("cat")) <= banned(build("x", "<think>", reasoning=MAY_THINK, bad_words=("cat",)))


def test_reasoning_can_neither_end_a_formatted_answer_nor_run_into_it(build):
    rules = build("</", "think", reasoning=THINKING, grammar=regex("x"), strips_leading_space=True)
    assert banned(rules) == {EOS, END, *ids(">cat")}


@pytest.mark.parametrize("budget", [0, 1, 3])
@pytest.mark.parametrize("opening", [[], *OPENINGS])
def test_a_spent_budget_forces_the_closing_ids(build, budget, opening):
    closing_ids = ids("\n", "</think>", "\n\n")
    reasoning = Reasoning(is_open=not opening, max_tokens=budget, closing_ids=tuple(closing_ids))
    rules = build(*opening, reasoning=reasoning)
    for _ in range(budget):
        assert banned(rules) == set()
        rules.advance(*ids("cat"))
    for token_id in closing_ids:
        assert edit(rules).tolist() == [0 if each == token_id else -math.inf for each in range(VOCAB_SIZE)]
        rules.advance(token_id)
    assert banned(rules) == set()


def test_reasoning_that_closes_on_its_last_token_is_not_closed_again(build):
    reasoning = Reasoning(is_open=True, max_tokens=2, closing_ids=tuple(ids("</think>")))
    assert banned(build("cat", "</think>", reasoning=reasoning)) == set()
