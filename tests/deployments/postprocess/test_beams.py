import math

import pytest
import torch
from msgspec.structs import replace
from transformers import LlamaConfig, LlamaForCausalLM

from stopline.deployments.messages import (
    Admission,
    Beams,
    Failure,
    Logprob,
    Output,
    Request,
    Sampling,
    Stops,
    TextPrompt,
)
from stopline.deployments.messages.errors import RequestError
from tests.support.answers import BOS, EOS, PROMPT, Script

LETTERS = list("abcdefgh")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=4 + len(LETTERS),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.4,
    )
    return LlamaForCausalLM(config).eval()


def score_with(model):
    @torch.no_grad()
    def score(request):
        logits = model(torch.tensor([request.prompt_ids + request.output_ids])).logits[0, -1]
        return dict(enumerate(logits.log_softmax(-1).tolist()))

    return score


def search(generation, score, max_outputs=math.inf, outputs_per_call=None):
    """`score` gives the logprobs of the tokens that may come next."""
    answers = []
    while pending := generation.pending():
        for key, request in list(pending.items())[:outputs_per_call]:
            if (max_outputs := max_outputs - 1) < 0:
                return answers + generation.expire()
            assert request.max_tokens == len(request.output_ids) + 1
            top = sorted(score(request).items(), key=lambda each: -each[1])[: request.sampling.logprobs]
            if top:
                output = Output(key, [top[0][0]], True, [Logprob(top[0][1], top)], Admission())
            else:
                output = Output(key, [], failure=Failure("invalid", "no token is left"))
            answers += generation.feed(output)
            assert not generation.wants(key)
    return answers


def from_table(script, table):
    def score(request):
        text = script.vocabulary.decode(request.output_ids)
        return {script.id_of(token): math.log(share) for token, share in table.get(text, {}).items()}

    return score


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0, -0.5])
@pytest.mark.parametrize(("width", "min_tokens", "last_id"), [(2, 0, 5), (3, 3, PROMPT), (4, 0, 9)])
def test_equals_transformers(model, width, min_tokens, last_id, length_penalty):
    script, prompt_ids, ending_ids = Script(LETTERS), [BOS, last_id], [EOS, 6]
    job = script.job(
        prompt={"token_ids": prompt_ids, "max_tokens": 7},
        n=width,
        beams=Beams(width, length_penalty),
        sampling={"min_tokens": min_tokens, "logprobs": 1},
        eos_token_ids=tuple(ending_ids),
    )
    answers = search(script.plan(job), score_with(model), outputs_per_call=2)
    expected = model.generate(
        torch.tensor([prompt_ids]),
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        max_new_tokens=7,
        min_new_tokens=min_tokens,
        eos_token_id=ending_ids,
        pad_token_id=EOS,
        return_dict_in_generate=True,
        output_scores=True,
    )
    lengths = (expected.beam_indices >= 0).sum(-1).tolist()
    sequences = [ids[2:][:length] for ids, length in zip(expected.sequences.tolist(), lengths, strict=True)]
    assert [each.token_ids for each in answers] == sequences
    scores = [
        sum(t.logprob for t in each.logprobs) / len(each.logprobs) ** length_penalty for each in answers
    ]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), rel=1e-4)
    assert [each.index for each in answers] == list(range(width))


@pytest.mark.parametrize(
    "stops",
    [
        {"strings": ("a", "cd")},
        {"patterns": ("[a-d]{2}",)},
        {"criteria": ({"type": "repetition", "repeats": 2}, {"type": "json"})},
    ],
)
def test_each_beam_ends_as_an_ordinary_answer_would(model, stops):
    script = Script(LETTERS)
    fields = {"prompt": {"max_tokens": 8, "echo": ">"}, "stops": stops, "eos_token_ids": ()}
    answers = search(script.plan(script.job(n=4, beams=Beams(4), **fields)), score_with(model))
    assert len({tuple(each.token_ids) for each in answers}) == 4
    assert any(each.finish.stop_reason for each in answers)
    for beam in answers:
        script.token_ids = [*beam.token_ids, PROMPT]
        assert script.answer(script.job(**fields)) == replace(beam, index=0, admission=None)


TABLE = {"": {"a": 0.6, "b": 0.4}, "a": {"c": 0.5, "d": 0.5}, "b": {"e": 0.9}, "be": {"</s>": 1.0}}


def test_a_beam_that_the_masks_leave_no_token_is_dropped():
    script = Script(LETTERS)
    (best,) = search(script.plan(script.job(beams=Beams(2))), from_table(script, TABLE))
    assert (best.text, best.finish.reason) == ("be", "stop")
    with pytest.raises(RequestError, match="no token is left"):
        search(script.plan(script.job(beams=Beams(2))), from_table(script, {"": TABLE[""]}))


@pytest.mark.parametrize(("max_outputs", "texts"), [(0, ["", ""]), (2, ["a", "b"]), (3, ["be", "ac"])])
def test_a_deadline_gives_the_best_beams_so_far(max_outputs, texts):
    script = Script(LETTERS)
    job = script.job(n=2, beams=Beams(2), stops={"criteria": ({"type": "deadline", "seconds": 1},)})
    answers = search(script.plan(job), from_table(script, TABLE), max_outputs)
    assert [(each.text, each.finish.stop_reason) for each in answers] == [(t, "deadline") for t in texts]


def test_prompts_are_searched_apart(model):
    script = Script(LETTERS)
    prompts = [script.job(prompt={"token_ids": [BOS, each]}).prompts[0] for each in (5, 9)]

    def best(prompts):
        answers = search(script.plan(script.job(prompts=prompts, beams=Beams(3))), score_with(model))
        return [each.token_ids for each in sorted(answers, key=lambda each: each.index)]

    assert best(prompts) == best(prompts[:1]) + best(prompts[1:])


def test_masks_and_penalties_reach_the_candidates_and_random_draws_are_refused():
    script = Script(LETTERS)

    def sent(**sampling):
        return script.plan(script.job(beams=Beams(2), sampling=sampling)).pending()[0].sampling

    assert sent(bad_words=("a",)).logprobs_after_rules
    assert not sent(min_tokens=3).logprobs_after_rules
    with pytest.raises(RequestError, match="top_p"):
        sent(top_p=0.5)


async def test_beams_on_the_real_engine_obey_stops_and_bad_words(service):
    async def best(**fields):
        request = Request(id="beams", arrived_at=0, prompts=[TextPrompt("1")], beams=Beams(2), **fields)
        return [delta.text async for delta in service.generate(request)]

    assert await best(stops=Stops(strings=("anch",))) == [" Oaks have a br"]
    assert await best(sampling=Sampling(bad_words=("Oaks",))) == [" else"]
