import pytest
from msgspec.structs import replace

from stopline.deployments.messages import Admission, Failure, Logprob, Output, Reasoning, Token
from stopline.deployments.messages.errors import RequestError
from tests.support.answers import BOS, EOS, PROMPT, Script, answer, calls_in, outcome

HERMES = {"calls": calls_in("hermes")}
CALL = ["<tool_call>", '{"name": "f", ', '"arguments": {"a": ', "1}}", "</tool_call>", "</s>"]


def test_the_echo_comes_first_once_and_is_never_matched():
    script = Script(["st", "op", "!"])
    job = script.job(prompt={"echo": "<s>stop!"}, stops={"strings": ("stop!",)})
    assert [delta.text for delta in script.deltas(job, resumes_after=[1])] == ["<s>stop!", ""]


def test_scoring_a_prompt_makes_no_token():
    script = Script([])
    generation = script.plan(script.job(prompt={"echo": "Once"}, sampling={"prompt_logprobs": 1}))
    assert generation.pending()[0].max_tokens == 0
    admission = Admission(prompt_logprobs=[Logprob(-2.0, [(EOS, -1.0)])])
    (delta,) = generation.feed(Output(0, [], finished=True, admission=admission))
    assert (delta.text, delta.finish.reason, delta.finish.completion_tokens) == ("Once", "length", 0)
    assert [(each.token.id, each.logprob, each.top) for each in delta.prompt_logprobs] == [
        (BOS, None, []),
        (PROMPT, -2.0, [(Token(EOS, b"</s>"), -1.0)]),
    ]
    assert not generation.pending()


def test_resuming_keeps_the_seed_and_the_first_admission():
    script = Script(["a", "b"])
    generation = script.plan(script.job(n=2, sampling={"seed": 7, "prompt_logprobs": 0}))
    before = generation.pending()[1]
    generation.feed(Output(1, script.token_ids[:1], admission=Admission(cached_tokens=1, prompt_logprobs=[])))
    after = generation.pending()[1]
    assert (before.output_ids, after.output_ids) == ([], script.token_ids[:1])
    assert after.sampling == replace(before.sampling, prompt_logprobs=None)
    (delta,) = generation.feed(Output(1, script.token_ids[1:], True, admission=Admission(cached_tokens=3)))
    assert (delta.index, delta.finish.cached_tokens, list(generation.pending())) == (1, 1, [0])


def test_choices_have_their_own_seeds():
    def seeds(seed):
        script = Script(["a"])
        pending = script.plan(script.job(n=3, sampling={"seed": seed})).pending()
        return [request.sampling.seed for request in pending.values()]

    assert seeds(None) == [None] * 3
    assert seeds(-1)[0] == -1
    assert len({*seeds(1), *seeds(2)}) == 6


def test_a_deadline_keeps_the_text_so_far_despite_min_tokens():
    script = Script(["a", "b", "c"])
    deadlines = tuple({"type": "deadline", "seconds": each} for each in (9, 0.5))
    stops = {"strings": ("ax",), "criteria": deadlines}
    generation = script.plan(script.job(n=2, arrived_at=100.0, stops=stops, sampling={"min_tokens": 3}))
    assert generation.deadline_at == 100.5
    generation.feed(Output(0, script.token_ids[:1]))
    ends = [(each.text, each.finish.reason, each.finish.stop_reason) for each in generation.expire()]
    assert ends == [("a", "length", "deadline"), ("", "length", "deadline")]
    assert not generation.pending() and not generation.wants(0)


def test_a_failed_sequence_fails_the_job():
    script = Script(["a"])
    with pytest.raises(RequestError, match="no token"):
        script.plan(script.job()).feed(Output(0, [], failure=Failure("invalid", "no token")))


def test_an_engine_that_ends_early_has_completed_the_grammar():
    assert outcome(["a"], prompt={"max_tokens": 5, "grammar": "g"})[1] == "stop"
    assert outcome(["a"], prompt={"max_tokens": 1, "grammar": "g"})[1] == "length"
    assert outcome(["a"], prompt={"max_tokens": 5})[1] == "length"


@pytest.mark.parametrize("special", [(), ("<tool_call>", "</tool_call>")])
def test_tool_calls(special):
    whole = answer(
        CALL, special, prompt=HERMES | {"reasoning": Reasoning(is_open=False, call_tokens=special)}
    )
    assert (whole.text, whole.finish.reason) == ("", "tool_calls")
    assert [(call.name, call.arguments) for call in whole.tool_calls] == [("f", '{"a": 1}')]


@pytest.mark.parametrize(("parallel", "num_calls"), [(True, 2), (False, 1)])
def test_further_calls_may_be_ruled_out(parallel, num_calls):
    whole = answer(CALL[:-1] + CALL, prompt={"calls": calls_in("hermes", is_parallel=parallel)})
    assert len(whole.tool_calls) == num_calls


def test_a_call_cut_short_is_length():
    assert outcome(CALL[:3], prompt=HERMES)[1] == "length"
    assert outcome(CALL, prompt=HERMES, stops={"strings": ("1",)})[1] == "length"


def test_explanation():
    whole = answer([" one", " branches", " of"], stops={"strings": ("e bra",)}, explain=True)
    explanation = whole.finish.explanation
    assert explanation.summary == 'Token 2 completed the stop string "e bra".'
    assert (whole.text, explanation.matched_text, explanation.cut_text) == (" on", "e bra", "e branches")
    assert [token.piece for token in explanation.prompt_tokens] == [b"<s>", b"Once"]
    assert [token.piece for token in explanation.tokens] == [b" one", b" branches"]
    assert 0 <= explanation.first_token_s <= explanation.total_s
    assert answer([" one"]).finish.explanation is None


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("includes", [True, False])
def test_an_explanation_has_the_whole_match(stream, includes):
    stops = {"patterns": (r"\d{3}",), "include_match": includes}
    explanation = answer(["a1", "2", "34"], stops=stops, explain=True, stream=stream).finish.explanation
    assert (explanation.matched_text, explanation.cut_text) == ("123", "4" if includes else "1234")


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({}, 'token 3 is its end-of-sequence token "</s>"'),
        ({"prompt": {"max_tokens": 1}}, "token limit, 1,"),
        ({"stops": {"token_ids": (5,)}}, 'Token 2, "[]", has the stop id 5'),
        ({"stops": {"token_sequences": ((4, 5),)}}, "sequence of stop ids"),
        ({"stops": {"patterns": (r"\d+",)}}, r'"4", which matches the stop pattern \d+'),
        ({"stops": {"criteria": ({"type": "json"},)}}, '"json" ended the answer at token 2'),
    ],
)
def test_every_cause_is_explained(fields, says):
    assert says in answer(["42", "[]", "</s>"], explain=True, **fields).finish.explanation.summary
