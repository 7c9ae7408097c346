"""The blocks that can be reused, and the events that tell of them. An event names no salt."""

import itertools


class ReuseTree:
    def __init__(self, block, levels, window, has_events):
        self.block, self.capacity, self.window, self.has_events = block, sum(levels), window, has_events
        self.hashes = {}  # least recently used first; a leaf goes before its parent
        self.events, self.ids = [], itertools.count()
        self._tell(type="created", num_blocks_per_cache_level=levels)

    def count_reused(self, salt, token_ids):
        ends = range(self.block, len(token_ids), self.block)
        held = (_hash(salt, token_ids[:end]) in self.hashes for end in ends)
        return self.block * sum(itertools.takewhile(bool, held))

    def store(self, salt, token_ids, *, with_partial):
        """All but the last token: full blocks after the prompt, and a partial one too at the end."""
        token_ids = token_ids[:-1]
        ends = list(range(self.block, len(token_ids) + 1, self.block))
        ends += [len(token_ids)] * bool(with_partial and len(token_ids) % self.block)
        hashes = [_hash(salt, token_ids[:end]) for end in ends]
        known = sum(itertools.takewhile(bool, (each in self.hashes for each in hashes)))
        for each in reversed(hashes):
            self.hashes[each] = self.hashes.pop(each, None)
        blocks = [
            {
                "type": "stored_block",
                "block_hash": hashes[place],
                "tokens": [
                    {"type": "unique_token", "token_id": each, "token_extra_id": 0}
                    for each in token_ids[place * self.block : ends[place]]
                ],
                "cache_level": 0,
                "priority": 35,
            }
            for place in range(known, len(ends))
        ]
        if evicted := list(self.hashes)[: max(0, len(self.hashes) - self.capacity)]:
            self.hashes = dict.fromkeys(list(self.hashes)[len(evicted) :])
            self._tell(type="removed", block_hashes=evicted)
        if blocks:
            self._tell(type="stored", parent_hash=hashes[known - 1] if known else None, blocks=blocks)

    def flush(self):
        events, self.events = self.events, []
        return events

    def _tell(self, **data):
        if self.has_events:
            self.events.append({"event_id": next(self.ids), "data": data, "window_size": self.window})


def _hash(salt, token_ids):
    return hash((salt, *token_ids)) % 2**64
