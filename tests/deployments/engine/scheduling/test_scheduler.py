"""Scheduling, seen from both sides: the chunks that the model is given and the answers that come back."""

import random

import pytest

from stopline.deployments.engine.logits.draw import draw
from stopline.deployments.engine.scheduling.scheduler import MAX_LOGITS_PER_CHUNK
from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.messages import QueueKey
from stopline.deployments.messages.errors import RequestError
from tests.support.paged_model import Answer, PagedModel, advance, generate, make_backend, make_request


def random_ids(length, seed=0):
    return random.Random(seed).choices(range(6), k=length)


def generate_naively(model, request):
    """No cache, batch or draft."""
    answer, sampling = list(request.output_ids), request.sampling
    while len(answer) < request.max_tokens:
        logits = model.logits_after(request.prompt_ids + answer)
        for token_id in set(answer):
            logits[token_id] -= sampling.frequency_penalty * answer.count(token_id)
        if len(answer) < sampling.min_tokens:
            logits[list(request.ending_ids)] = -float("inf")
        answer.append(draw(logits[None], [sampling], [len(answer)]).item())
        if answer[-1] in request.ending_ids:
            break
    return answer[len(request.output_ids) :]


def score_naively(model, token_ids, start, length=None):
    return [
        model.logits_after(token_ids[:end], length).log_softmax(-1)[token_ids[end]].item()
        for end in range(start, len(token_ids))
    ]


def random_request(rng):
    prompt = random_ids(24, seed=rng.randrange(2))[: rng.randrange(20)] + rng.choices(range(6), k=1)
    return make_request(
        prompt,
        max_tokens=rng.randrange(14),
        output_ids=rng.choices(range(5), k=rng.choice([0, 0, 3])),
        ending_ids=rng.choice([(), (5,)]),
        temperature=rng.choice([0, 1]),
        seed=rng.randrange(100),
        min_tokens=rng.choice([0, 5]),
        frequency_penalty=rng.choice([0, 0.25]),
        logprobs=rng.choice([None, 2]),
        prompt_logprobs=rng.choice([None, None, 0]),
        queue_key=QueueKey(
            rng.choice("aab"), rng.choice([0, 0, 1]), rng.randrange(3), is_flex=rng.random() < 0.3
        ),
        cache_seed=rng.choice([b"", b"", b"salted"]),
    )


def random_extras(rng, block_size, max_batch_tokens):
    """Windows, state and longrope, each often with just the room that one sequence needs."""
    least = {size: 1 - -size // block_size - -max_batch_tokens // block_size for size in (3, 8)}
    windows = rng.choice([(), (3,), (8,), (3, 8)])
    return {
        "window_blocks": {size: least[size] + rng.choice([0, 2, 40]) for size in windows},
        "num_states": rng.choice([0, 0, 0, 1, 3, 20]),
        "rotary_limit": rng.choice([None, None, 12]),
        "max_resumed_tokens": rng.choice([None, 3]),
    }


@pytest.mark.parametrize("seed", range(120))
async def test_no_schedule_changes_an_answer(seed):
    rng = random.Random(seed)
    block_size = rng.choice([1, 2, 4, 16])
    max_batch_size, max_batch_tokens = rng.choice([1, 3, 8, 8]), rng.choice([2, 7, 64])
    extras = random_extras(rng, block_size, max_batch_tokens) if seed % 4 else {}
    model = PagedModel(-(-rng.choice([34, 48, 200]) // block_size), block_size, **extras)
    backend = make_backend(
        model,
        max_batch_size=max_batch_size,
        max_batch_tokens=max_batch_tokens,
        prefix_caching=rng.random() < 0.8,
        prompt_lookup_tokens=rng.choice([0, 4]),
    )
    requests = [random_request(rng) for _ in range(12)]
    answers, aborted = [], set()
    while len(answers) < len(requests) or backend.scheduler.has_work:
        while len(answers) < len(requests) and (not backend.scheduler.has_work or rng.random() < 0.6):
            backend.submit(len(answers), requests[len(answers)])
            answers.append(Answer())
        if rng.random() < 0.05:
            victim = rng.randrange(len(answers))
            backend.abort(victim)
            answers[victim].has_ended = True
            aborted.add(victim)
        step = await advance(backend, answers)

    assert step.stats.kv_blocks_used == 0
    assert max(map(len, model.steps)) <= max_batch_size
    assert max(sum(len(chunk.token_ids) for chunk in chunks) for chunks in model.steps) <= max_batch_tokens
    for sequence_id, (request, answer) in enumerate(zip(requests, answers, strict=True)):
        expected = generate_naively(model, request)
        if sequence_id in aborted:
            assert answer.token_ids == expected[: len(answer.token_ids)]
            continue
        assert answer.has_ended
        assert answer.token_ids == expected
        given = request.prompt_ids + request.output_ids
        if request.sampling.logprobs is not None:
            scores = score_naively(model, given + expected, len(given))
            assert [each.value for each in answer.logprobs] == pytest.approx(scores)
        if request.sampling.prompt_logprobs is not None:
            scores = score_naively(model, request.prompt_ids, 1, len(given))
            assert [each.value for each in answer.admission.prompt_logprobs] == pytest.approx(scores)


async def test_a_stream_gets_a_token_every_step_while_a_long_prompt_is_read():
    backend = make_backend(max_batch_tokens=16)
    answers = [Answer(), Answer()]
    backend.submit(0, make_request([1], max_tokens=50))
    await advance(backend, answers)
    backend.submit(1, make_request(random_ids(150)))
    for num_steps in range(1, 11):
        assert answers[1].token_ids == []
        await advance(backend, answers)
        assert len(answers[0].token_ids) == 1 + num_steps
    assert len(answers[1].token_ids) == 1


def test_time_in_the_queue_leaves_out_the_encoding_of_pictures_and_grammars(monkeypatch):
    sequence, own = Sequence(0, make_request([1])), make_backend().scheduler
    monkeypatch.setattr(own, "_clock", iter([5, 6]).__next__)
    own.add(sequence)
    own.schedule()
    assert sequence.queued_s == 1


async def test_choices_submitted_together_compute_and_hold_the_prompt_once():
    model = PagedModel()
    backend = make_backend(model)
    for choice in range(4):
        backend.submit(choice, make_request(random_ids(41), temperature=1))
    step = await backend.step()
    assert [len(chunk.token_ids) for chunk in model.steps[0]] == [41, 1, 1, 1]
    assert step.stats.kv_blocks_used == 10 + 4


@pytest.mark.parametrize(("prefix_caching", "cached_tokens"), [(True, 20), (False, 0)])
async def test_the_next_turn_reuses_prompt_and_answer(prefix_caching, cached_tokens):
    backend = make_backend(prefix_caching=prefix_caching)
    [first] = await generate(backend, make_request(random_ids(14), max_tokens=8))
    [second] = await generate(backend, make_request(random_ids(14) + first.token_ids + [1, 2, 3]))
    assert (first.admission.cached_tokens, second.admission.cached_tokens) == (0, cached_tokens)


async def test_eviction_takes_the_end_of_the_least_recently_used_prefix():
    backend = make_backend(PagedModel(num_blocks=9))

    async def count_cached(seed, length=13):
        [answer] = await generate(backend, make_request(random_ids(length, seed), max_tokens=1))
        return answer.admission.cached_tokens

    assert [await count_cached(seed) for seed in (1, 2, 1, 3)] == [0, 0, 12, 0]
    assert [await count_cached(seed) for seed in (1, 2)] == [12, 8]


async def test_a_full_cache_preempts_the_youngest_which_then_finishes():
    model = PagedModel(num_blocks=8)
    backend = make_backend(model)
    requests = [make_request(random_ids(6, seed), max_tokens=20) for seed in range(3)]
    answers = await generate(backend, *requests)
    assert backend.scheduler.stats().preemptions >= 2
    assert [answer.token_ids for answer in answers] == [generate_naively(model, each) for each in requests]
    assert [chunks[0].start for chunks in model.steps[:20]] == [0, *range(6, 25)]


async def test_only_prompts_with_the_same_seed_share_blocks():
    backend = make_backend()
    cached = []
    for seed in (b"a", b"", b"b", b"a", b""):
        [answer] = await generate(backend, make_request(random_ids(9), cache_seed=seed))
        cached.append(answer.admission.cached_tokens)
    assert cached == [0, 0, 0, 8, 8]


@pytest.mark.parametrize(
    ("late", "goes_ahead"),
    [
        (QueueKey("b", 9, 9), True),
        (QueueKey("a", -1, 9), True),
        (QueueKey("a", 0, 9), False),
        (QueueKey("a", 1), False),
    ],
)
@pytest.mark.parametrize(
    ("room", "prompt_length"),
    [({"max_batch_size": 3}, 5), ({"num_blocks": 9}, 9), ({"max_batch_tokens": 40}, 100)],
    ids=["places", "blocks", "budget"],
)
async def test_another_tenant_or_a_better_priority_starts_in_the_next_step(
    room, prompt_length, late, goes_ahead
):
    options = dict(room)
    model = PagedModel(options.pop("num_blocks", 400))
    backend, answers = make_backend(model, **options), [Answer() for _ in range(9)]
    lengths = [9, 9, *[prompt_length] * 6]
    requests = [make_request(random_ids(n, i), queue_key=QueueKey("a", 0, i)) for i, n in enumerate(lengths)]
    for number, request in enumerate(requests):
        backend.submit(number, request)
    await advance(backend, answers)
    requests.append(make_request(random_ids(9, 99), queue_key=late))
    backend.submit(8, requests[8])
    await advance(backend, answers)
    assert bool(answers[8].token_ids) == goes_ahead
    while backend.scheduler.has_work:
        await advance(backend, answers)
    assert [answer.token_ids for answer in answers] == [generate_naively(model, each) for each in requests]


async def test_a_sequence_may_fill_the_cache_but_not_exceed_it():
    backend = make_backend(PagedModel(num_blocks=4), prompt_lookup_tokens=8)
    [answer] = await generate(backend, make_request([1] * 10, max_tokens=6))
    assert len(answer.token_ids) == 6
    with pytest.raises(RequestError, match=r"17 tokens.*holds 16"):
        backend.submit(0, make_request([1] * 10, max_tokens=7))


async def test_scoring_bounds_the_logits_of_a_step_and_skips_the_prefix_cache():
    model = PagedModel(num_blocks=400)
    backend = make_backend(model, max_batch_tokens=8192)
    prompts = [random_ids(length) for length in (300, 100, 100, 100, 100)]
    answers = await generate(backend, *(make_request(each, 0, prompt_logprobs=1) for each in prompts))
    assert [len(answer.admission.prompt_logprobs) for answer in answers] == [299, 99, 99, 99, 99]
    assert all(answer.token_ids == [] and answer.admission.cached_tokens == 0 for answer in answers)
    assert max(sum(chunk.num_logits for chunk in chunks) for chunks in model.steps) < 2 * MAX_LOGITS_PER_CHUNK


class CountingModel(PagedModel):
    def forward(self, chunks):
        logits = super().forward(chunks)
        last_ids = [each for chunk in chunks for each in chunk.token_ids[-chunk.num_logits :]]
        logits[range(len(logits)), [(each + 1) % self.vocab_size for each in last_ids]] = 99
        return logits


async def test_prompt_lookup_copies_many_tokens_a_step():
    model = CountingModel()
    backend = make_backend(model, prompt_lookup_tokens=7)
    [answer] = await generate(backend, make_request([0, 1, 2, 3, 4, 5] * 3, max_tokens=60))
    assert answer.token_ids == [0, 1, 2, 3, 4, 5] * 10
    assert len(model.steps) == 8


async def test_an_ending_id_cuts_an_accepted_draft_short():
    backend = make_backend(CountingModel(), prompt_lookup_tokens=7)
    [answer] = await generate(backend, make_request([0, 1, 2, 3, 4, 5] * 3, ending_ids=(2,)))
    assert answer.token_ids == [0, 1, 2]
