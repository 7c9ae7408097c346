"""What a reply lists: prompts scored once, true ranks, a limit, and only the beams that were found."""

import pytest
import torch

from stopline.app.ingress.request.backlog import Backlog
from stopline.deployments.engine.logits.scores import look_up
from stopline.deployments.messages import (
    Beams,
    Delta,
    PreparedPrompt,
    Request,
    Sampling,
    Stops,
    TextPrompt,
)
from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import RequestError
from stopline.deployments.preprocess.limits import check_request, fit_reply
from tests.app.ingress.test_pipeline import answer, both_ways, make_request
from tests.support.answers import Script
from tests.support.api import serving
from tests.support.triton import HttpClient


@both_ways
@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_each_prompt_is_scored_once(service, stream, max_tokens):
    sampling = Sampling(temperature=0, logprobs=2, prompt_logprobs=2)
    fields = {"sampling": sampling, "echo": True, "max_tokens": max_tokens, "stream": stream}
    texts = ["1 and 2", "6 or so"]
    alone = [(await answer(service, make_request(text, **fields)))[0] for text in texts]
    service.group.submitted.clear()
    request = Request(id="r", arrived_at=0, prompts=list(map(TextPrompt, texts)), n=3, **fields)
    choices = await answer(service, request)
    assert sum(each.sampling.prompt_logprobs is not None for each in service.group.submitted) == 2
    for choice in choices:
        expected = alone[choice.index // 3]
        assert choice.text == expected.text
        assert [each.token for each in choice.prompt_logprobs] == [e.token for e in expected.prompt_logprobs]
        assert all(each.rank >= 1 for each in choice.prompt_logprobs[1:])


def test_choices_that_begin_first_wait_for_the_scores():
    backlog = Backlog(Script(["a"]).job(n=3, sampling={"prompt_logprobs": 0}))
    backlog.add(Delta(1, "a"))
    backlog.add(Delta(1, "b"))
    assert not backlog.deltas
    backlog.add(Delta(0, "c", prompt_logprobs=["scores"]))
    backlog.add(Delta(2, "d"))
    firsts = [backlog.pop() for _ in range(3)]
    assert [(each.text, each.prompt_logprobs) for each in firsts] == [
        (t, ["scores"]) for t in ("c", "ab", "d")
    ]
    backlog.add(Delta(1, "e"))
    assert backlog.pop().prompt_logprobs is None


def test_a_token_outside_the_top_has_its_true_rank():
    logprobs = torch.tensor([[3.0, 0.0, 2.0, 1.0]] * 4).log_softmax(-1)
    assert [each.rank for each in look_up(logprobs, [0, 1, 2, 3], 1)] == [1, 4, 2, 3]


def fit(max_tokens, num_prompts=1, **fields):
    request = make_request("", max_tokens=max_tokens, **fields)
    prompts = [PreparedPrompt(token_ids=[1] * 10, max_tokens=max_tokens or 500)] * num_prompts
    return fit_reply(request, prompts, Limits(max_reply_tokens=100))[0].max_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 11, "echo": True},
        {"n": 11, "explain": True},
        {"n": 2, "sampling": Sampling(prompt_logprobs=5), "stream": True},
        {"num_prompts": 6, "sampling": Sampling(prompt_logprobs=1)},
        {"n": 2, "sampling": Sampling(logprobs=5)},
    ],
)
def test_a_reply_that_could_list_too_much_is_refused(fields):
    with pytest.raises(RequestError, match="max_reply_tokens is 100"):
        fit(10, **fields)


def test_the_limit_leaves_other_replies_alone_and_ends_an_open_one():
    assert fit(400, n=100) == fit(400, sampling=Sampling(logprobs=20), stream=True) == 400
    assert fit(None, n=2, echo=True, sampling=Sampling(logprobs=3)) == 10


def test_many_choices_take_few_criteria():
    with pytest.raises(RequestError, match="1152 criteria over all choices"):
        check_request(make_request("", n=128, stops=Stops(criteria=({"type": "json"},) * 9)), Limits(), 99)


def test_beams_take_few_stop_ids():
    with pytest.raises(RequestError, match="33 ids for beams"):
        check_request(make_request("", beams=Beams(2), stops=Stops(token_ids=tuple(range(33)))), Limits(), 99)


@both_ways
async def test_a_beam_that_does_not_exist_is_padding(service, stream):
    only = Sampling(allowed_token_ids=(316,))
    request = make_request("6", only, max_tokens=1, beams=Beams(3), n=3, stream=stream, echo=True)
    found, *others = await answer(service, request)
    assert (found.token_ids, found.is_padding) == ([316], False)
    assert [(each.text, each.token_ids, each.is_padding) for each in others] == [("", [], True)] * 2


async def test_triton_returns_only_the_beams_that_were_found(service):
    no_time = {"stop_criteria": [{"type": "deadline", "seconds": 1e-9}], "return_log_probs": True}
    async with HttpClient(service) as http:
        reply = (await http.generate(text_input=["1", "6"], beam_width=3, **no_time)).json()
    assert (reply["text_output"], reply["batch_index"]) == (["", ""], [0, 1])


async def test_every_choice_has_the_echo_and_true_ranks_over_http(service):
    body = {"prompt": "1 6 1", "echo": True, "logprobs": 1, "prompt_logprobs": 0, "max_tokens": 1, "n": 2}
    async with serving(service) as api:
        first, second = (await api.http.post("/v1/completions", json=body | {"temperature": 0})).json()[
            "choices"
        ]
    assert second == first | {"index": 1}
    ranks = [entry["rank"] for scores in first["prompt_logprobs"][1:] for entry in scores.values()]
    assert min(ranks) >= 1 and max(ranks) > 2
