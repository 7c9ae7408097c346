"""Planning a step before the last one is read changes no answer. The model hashes all that a token reads."""

import math
import random

import msgspec
import numpy as np
import pytest
import torch

from tests.support.cuda import DEVICE
from tests.support.paged_model import Answer, PagedModel, advance, generate, make_backend, make_request

from stopline.deployments.engine.pytorch.sampling.device import DeviceSampler  # isort: skip (it needs Triton)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class QueuedModel(PagedModel):
    def __init__(self, *arguments, **extras):
        super().__init__(*arguments, **extras)
        self.sampler = DeviceSampler(DEVICE, 64)

    def forward(self, chunks):
        known = [msgspec.structs.replace(chunk, token_ids=self._look_up(chunk.token_ids)) for chunk in chunks]
        return super().forward(known).to(DEVICE)

    def _look_up(self, token_ids):
        given, index = (torch.from_numpy(each).to(DEVICE) for each in self.sampler.split(np.array(token_ids)))
        return (given + self.sampler.look_up(index)).tolist()


def summarize(answers):
    return [
        (
            each.token_ids,
            [round(score.value, 4) for score in each.admission.prompt_logprobs or []],
            each.failure,
        )
        for each in answers
    ]


@pytest.mark.parametrize(
    ("extras", "settings"),
    [
        ({"window_blocks": {5: 9}, "rotary_limit": 12}, {}),
        ({"num_states": 3}, {}),
        ({}, {"prompt_lookup_tokens": 2}),  # which samples on the device, but does not overlap
    ],
)
async def test_answers_are_the_same_through_endings_preemption_and_shared_prefixes(extras, settings):
    rng = random.Random(len(extras))
    stem = rng.choices(range(6), k=11)
    requests = [
        make_request(stem[:9], 12, presence_penalty=0.5),
        make_request(stem, 9, prompt_logprobs=0),
        make_request(stem[:3], 12, temperature=1, seed=4, ending_ids=(1,)),
        make_request(stem[:2], 0),
        make_request(stem[:5], 1),
    ]
    expected = await generate(make_backend(PagedModel(**extras)), *requests)
    backend = make_backend(QueuedModel(7, **extras), max_batch_tokens=8, **settings)
    assert summarize(await generate(backend, *requests)) == summarize(expected)
    assert backend.scheduler.stats().preemptions > 0


async def test_a_sequence_that_is_aborted_while_its_draw_is_on_the_way_says_no_more():
    backend, answers = make_backend(QueuedModel()), [Answer(), Answer()]
    for index in range(2):
        backend.submit(index, make_request([index], 3))
    await advance(backend, answers)
    backend.abort(0)
    while backend.has_work:
        step = await advance(backend, answers)
    [alone] = await generate(make_backend(), make_request([1], 3))
    assert (answers[0], answers[1].token_ids, step.stats.kv_blocks_used) == (Answer(), alone.token_ids, 0)


class BrokenModel(QueuedModel):
    def logits_of(self, chunk, logits):
        return logits.fill_(math.nan) if chunk.token_ids[0] == 5 and chunk.start == 0 else logits

    def forward(self, chunks):
        parts = super().forward(chunks).split([chunk.num_logits for chunk in chunks])
        return torch.cat([*map(self.logits_of, chunks, parts)])


async def test_a_request_with_no_token_to_draw_fails_alone():
    masked = make_request([1], bad_token_sequences=tuple((each,) for each in range(6)))
    doomed = [masked, make_request([5], temperature=1, logprobs=1), make_request([5, 1], prompt_logprobs=0)]
    *failed, spared = await generate(make_backend(BrokenModel()), *doomed, make_request([2], 3))
    assert [(each.failure.kind, each.token_ids) for each in failed] == [
        ("invalid", []),
        *[("internal", [])] * 2,
    ]
    assert spared.token_ids == (await generate(make_backend(), make_request([2], 3)))[0].token_ids
