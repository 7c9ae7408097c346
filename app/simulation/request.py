"""One request of a trace, on its way through the fleet."""

import math

from stopline.deployments.engine.scheduling.sequence import Sequence
from stopline.deployments.fleet.prefixes import count_keys, count_tokens
from stopline.deployments.fleet.routing import Demand
from stopline.deployments.fleet.traces.trace import TracedRequest
from stopline.deployments.messages import QueueKey, SequenceRequest


class VirtualRequest:
    """Its tokens are all its own number. What it shares with others is in its ready-made hashes.

    It asks for as many tokens as there is room for, since no real router knows where an answer will end.
    """

    def __init__(self, number: int, arrival: TracedRequest, block_size: int, max_seq_len: int) -> None:
        self.number = number
        self.arrival = arrival
        self._max_tokens = max_seq_len - arrival.prompt_tokens
        self.cached_tokens = 0
        self.first_token_at = self.ended_at = math.nan  # which they stay if it is refused
        num_own = arrival.prompt_tokens // block_size + 1 - len(arrival.prefix_ids)
        blocks = [*arrival.prefix_ids, *range(-(number + 1) << 24, (-(number + 1) << 24) + num_own)]
        ends = map(count_tokens, range(1, count_keys(arrival.prompt_tokens) + 1))
        self._block_hashes = [block.to_bytes(8, "big", signed=True) for block in blocks[:-1]]
        self._prefix_hashes = [hash((blocks[(end - 1) // block_size], end)) for end in ends]

    def make_demand(self) -> Demand:
        request = SequenceRequest(
            prompt_ids=[self.number] * self.arrival.prompt_tokens,
            max_tokens=self._max_tokens,
            queue_key=QueueKey(arrived_at=self.arrival.at_s, request_id=str(self.number)),
        )
        demand = Demand([request])
        demand.hashes = self._prefix_hashes
        return demand

    def make_sequence(self, request: SequenceRequest) -> Sequence:
        sequence = Sequence(self.number, request)
        sequence.max_length = min(sequence.max_length, len(request.prompt_ids) + self.arrival.output_tokens)
        sequence.block_hashes, sequence.prefix_hashes = self._block_hashes.copy(), self._prefix_hashes.copy()
        return sequence
