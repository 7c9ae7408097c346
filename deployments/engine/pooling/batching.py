"""Which waiting inputs run together. It handles no tensors."""

import bisect
import itertools

from msgspec.structs import replace

from stopline.deployments.fleet.queues.fairness import FairQueue
from stopline.deployments.messages import QueueKey


class Batcher:
    """Requests take turns to name an input, and the inputs nearest to it in length join it, from any request.

    So a batch needs little padding, and a short request does not wait for the end of a long one.
    """

    def __init__(self, max_size: int, max_tokens: int, max_padding: int) -> None:
        """`max_tokens` counts padding too. `max_padding` tokens cost about as much as one more pass."""
        self._max_size = max_size
        self._max_tokens = max_tokens
        self._max_padding = max_padding
        self._inputs: dict[int, tuple[int, QueueKey]] = {}  # id -> (length, request)
        self._by_length: list[tuple[int, int]] = []  # (length, id), sorted
        self._requests: dict[QueueKey, dict[int, None]] = {}
        self._turns: FairQueue[QueueKey] = FairQueue()
        self._clock = itertools.count()

    def __len__(self) -> int:
        return len(self._inputs)

    def add(self, input_id: int, length: int, queue_key: QueueKey) -> None:
        self._inputs[input_id] = length, queue_key
        bisect.insort(self._by_length, (length, input_id))
        if queue_key not in self._requests:
            self._queue_up(queue_key)
        self._requests.setdefault(queue_key, {})[input_id] = None

    def remove(self, input_id: int) -> None:
        """Unknown ids are ignored."""
        if input_id not in self._inputs:
            return
        length, queue_key = self._inputs.pop(input_id)
        del self._by_length[bisect.bisect_left(self._by_length, (length, input_id))]
        del self._requests[queue_key][input_id]
        if not self._requests[queue_key]:
            del self._requests[queue_key]
            self._turns.remove(queue_key)

    def take(self, is_single: bool = False) -> list[int]:
        """Removes the next batch. An input that is longer than `max_tokens` runs alone."""
        if (queue_key := self._turns.first()) is None:
            return []
        self._turns.start(queue_key)
        self._turns.remove(queue_key)
        self._queue_up(queue_key)
        first = next(iter(self._requests[queue_key]))
        place = bisect.bisect_left(self._by_length, (self._inputs[first][0], first))
        batch = [first] if is_single else self._gather(place)
        for input_id in batch:
            self.remove(input_id)
        return batch

    def _queue_up(self, queue_key: QueueKey) -> None:
        self._turns.add(queue_key, replace(queue_key, arrived_at=next(self._clock)))

    def _gather(self, place: int) -> list[int]:
        """Grows a range of `_by_length` from `place`, each time on the side that adds less padding."""
        inputs = self._by_length
        start, end, num_tokens = place, place + 1, inputs[place][0]
        while (size := end - start + 1) <= self._max_size:
            options = [
                (padding, added)
                for added, longest in ((end, end), (start - 1, end - 1))
                if 0 <= added < len(inputs)
                and (padded := size * inputs[longest][0]) <= self._max_tokens
                and (padding := padded - num_tokens - inputs[added][0]) <= self._max_padding
            ]
            if not options:
                break
            added = min(options)[1]
            start, end, num_tokens = min(start, added), max(end, added + 1), num_tokens + inputs[added][0]
        return [input_id for _, input_id in inputs[start:end]]
