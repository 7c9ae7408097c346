"""What windows and recurrent state hold and reuse. `test_scheduler.py` shows that answers stay the same."""

import random

import pytest

from tests.support.paged_model import PagedModel, generate, make_backend, make_request

PROMPT = random.Random(0).choices(range(6), k=100)


async def count_cached(backend, *prompts):
    answers = await generate(backend, *(make_request(prompt, 2) for prompt in prompts))
    return [answer.admission.cached_tokens for answer in answers]


async def test_a_long_sequence_runs_in_the_blocks_of_a_window_and_a_step():
    backend = make_backend(PagedModel(window_blocks={8: 2 + 1 + 3}), max_batch_tokens=12)
    [answer] = await generate(backend, make_request(PROMPT, 100))
    assert (len(answer.token_ids), backend.scheduler.stats().preemptions) == (100, 0)


async def test_a_prefix_is_reused_only_while_its_last_window_is_held():
    backend = make_backend(PagedModel(window_blocks={8: 8}), max_batch_tokens=12)
    await count_cached(backend, PROMPT)
    assert await count_cached(backend, [*PROMPT, 1]) == [100]
    assert await count_cached(backend, PROMPT[:41]) == [0]


async def test_choices_and_the_next_turn_start_from_a_snapshot_of_the_state():
    backend = make_backend(PagedModel(num_states=8))
    assert await count_cached(backend, PROMPT, PROMPT, PROMPT) == [0, 92, 92]
    assert await count_cached(backend, [*PROMPT[:97], 5, 5, 5, 5]) == [92]


async def test_a_shared_beginning_gets_a_snapshot_once_it_has_been_seen_twice():
    backend = make_backend(PagedModel(num_states=8))
    cached = [await count_cached(backend, PROMPT[:40] + [each] * 30) for each in range(3)]
    assert cached == [[0], [0], [40]]


async def test_sequences_wait_for_a_state_slot():
    model = PagedModel(num_states=2)
    await generate(make_backend(model), *(make_request([each]) for each in range(5)))
    assert max(map(len, model.steps)) == 2


async def test_a_model_with_state_makes_no_drafts_and_says_so(caplog):
    model = PagedModel(num_states=2)
    await generate(make_backend(model, prompt_lookup_tokens=4), make_request([1, 2] * 4, 8))
    assert len(model.steps) == 8
    assert "a recurrent state cannot forget a wrong guess" in caplog.text


async def test_prompts_that_stop_for_a_snapshot_share_their_steps():
    model = PagedModel(num_blocks=400, num_states=32)
    prompts = [[*divmod(number, 6), *PROMPT[:38]] for number in range(16)]
    await generate(make_backend(model, max_batch_tokens=8192), *(make_request(each, 1) for each in prompts))
    assert [len(chunks) for chunks in model.steps] == [16, 16]


@pytest.mark.parametrize("num_states", [2, 3, 8, 9])
async def test_no_snapshot_costs_another_sequence_its_slot(num_states):
    backend = make_backend(PagedModel(num_blocks=400, num_states=num_states), max_batch_tokens=8192)
    await count_cached(backend, *([*divmod(number, 6), *PROMPT[:38]] for number in range(12)))
    assert backend.scheduler.stats().preemptions == 0


async def test_a_resumed_chunk_is_bounded_and_holds_up_no_stream():
    model = PagedModel(num_states=8, max_resumed_tokens=10)
    backend = make_backend(model, max_batch_tokens=64, prefix_caching=False)
    await generate(backend, make_request(PROMPT, 1), make_request([1], 4))
    lengths = [[len(chunk.token_ids) for chunk in chunks] for chunks in model.steps]
    assert lengths == [[64], [10, 1], [10, 1], [10, 1], [6, 1]]
