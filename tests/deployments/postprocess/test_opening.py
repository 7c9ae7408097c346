import pytest

from stopline.deployments.messages import Reasoning
from tests.support.answers import Script, answer, chunks, outcome

CHAT = {"strips_leading_space": True, "reasoning": Reasoning(is_open=False)}
THINKING = ["\n", "<think>", "\nmaybe#", " so\n", "</think>", "\n\n", "Yes", "#", "</s>"]


def test_chat_drops_leading_space_before_matching():
    assert outcome(["\n", " \nHi", "\n"], prompt=CHAT, stops={"strings": ("\n",)}) == ("Hi", "stop", "\n", 3)


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("hides", [True, False])
def test_text_stops_skip_reasoning(special, hides):
    whole = answer(THINKING, special, prompt=CHAT, stops={"strings": ("#",)}, skip_special_tokens=hides)
    assert (whole.reasoning, whole.text) == ("maybe# so", "Yes")
    assert (whole.finish.reasoning_tokens, whole.finish.completion_tokens) == (4, 8)


def test_the_template_may_have_opened_it():
    whole = answer(THINKING[2:], prompt=CHAT | {"reasoning": Reasoning(is_open=True)})
    assert (whole.reasoning, whole.text) == ("maybe# so", "Yes#")


@pytest.mark.parametrize(
    ("closing", "special", "budget"),
    [
        (["</think>"], (), 2),
        (["</think>"], ("</think>",), 2),
        (["</think>"], ("</think>",), None),
        (["</", "think>"], (), 2),
    ],
)
def test_a_character_cut_short_by_the_end_of_the_reasoning_is_dropped(closing, special, budget):
    script = Script(["hm", "好".encode()[:2], *closing, "\n\n", "Yes"], special)
    reasoning = Reasoning(is_open=True, max_tokens=budget, closing_ids=tuple(map(script.id_of, closing)))
    whole = script.answer(script.job(prompt=CHAT | {"reasoning": reasoning}))
    assert (whole.reasoning, whole.text) == ("hm", "Yes")


def test_only_at_the_start_and_only_in_chat():
    assert answer(["So", "<think>", "a"], prompt=CHAT).text == "So<think>a"
    assert answer(["<think>", "a", "</think>"]).text == "<think>a</think>"


def test_half_a_tag_is_text():
    assert answer(["<", "thi"], prompt=CHAT).text == "<thi"
    assert answer(["<think>", "a </", "thi"], prompt=CHAT).reasoning == "a </thi"
    assert chunks(["<", "t", "able>", "x"], prompt=CHAT) == ["", "", "<table>", "x"]


def test_a_stop_in_what_might_have_been_a_tag_ends_on_its_own_token():
    whole = answer(["<", "t", "able>"], prompt=CHAT, stops={"strings": ("<",)})
    assert (whole.text, whole.finish.completion_tokens, len(whole.token_ids)) == ("", 1, 1)


def test_repetition_ends_reasoning_too():
    stops = {"criteria": ({"type": "repetition", "repeats": 3},)}
    whole = answer(["<think>", *[" hm"] * 9], prompt=CHAT, stops=stops)
    assert (whole.reasoning, whole.finish.stop_reason) == ("hm hm hm", "repetition")
