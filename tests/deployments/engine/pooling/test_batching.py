from hypothesis import given
from hypothesis import strategies as st

from stopline.deployments.engine.pooling.batching import Batcher
from stopline.deployments.messages import QueueKey


def fill(batcher, lengths, first_id=0, **queue_key):
    for place, length in enumerate(lengths):
        batcher.add(first_id + place, length, QueueKey(request_id=str(first_id), **queue_key))


@given(st.lists(st.lists(st.integers(1, 150), max_size=12), max_size=5))
def test_every_input_runs_once_within_the_budgets(requests):
    batcher, lengths, seen = Batcher(max_size=6, max_tokens=128, max_padding=10), {}, []
    for number, request in enumerate(requests):
        fill(batcher, request, 100 * number)
        lengths |= dict(enumerate(request, 100 * number))
    while batch := batcher.take():
        sizes = [lengths[i] for i in batch]
        padded = len(batch) * max(sizes)
        assert len(batch) == 1 or (len(batch) <= 6 and padded <= min(128, sum(sizes) + 10))
        seen += batch
    assert sorted(seen) == sorted(lengths)


def test_like_lengths_share_a_batch_across_requests():
    batcher = Batcher(max_size=8, max_tokens=1000, max_padding=5)
    fill(batcher, [10, 90])
    fill(batcher, [91, 11], 10)
    assert [batcher.take(), batcher.take()] == [[0, 11], [1, 10]]


def test_a_small_request_does_not_wait_for_a_large_one():
    batcher = Batcher(max_size=2, max_tokens=1000, max_padding=0)
    fill(batcher, [50] * 40)
    batcher.take()
    fill(batcher, [5], 100)
    assert [100] in (batcher.take(), batcher.take())


def test_priority_and_removal():
    batcher = Batcher(max_size=1, max_tokens=1000, max_padding=0)
    fill(batcher, [5, 5])
    fill(batcher, [7, 7], 10, priority=-1)
    batcher.remove(0)
    assert [batcher.take() for _ in range(4)] == [[10], [11], [1], []]
