"""Logprobs from the library, and the turns that scoring a prompt takes with other requests."""

import asyncio
from typing import Any

from stopline.deployments.engine.logits.scores import look_up
from stopline.deployments.engine.tensorrt.engine import Engine
from stopline.deployments.messages import Adapter, Logprob

_MAX_PROMPT_LOGITS = 2**29  # 2 GiB on a GPU, where running out of memory fails every request
_ROWS_AT_ONCE = 64


def read_entry(entry: dict[int, Any], token_id: int, num_top: int) -> Logprob:
    """An entry holds the likeliest tokens and perhaps the chosen one, in no promised order."""
    pairs = sorted(((each_id, each.logprob) for each_id, each in entry.items()), key=lambda pair: -pair[1])
    # Only a greedy choice can be absent, by losing a tie with the first.
    return Logprob(entry[token_id].logprob if token_id in entry else pairs[0][1], pairs[:num_top])


def read_prompt(result: Any, prompt_ids: list[int], num_top: int) -> list[Logprob] | None:
    """None unless every token is scored. Row `i` predicts token `i + 1`. Slow, so keep it off the loop."""
    targets, logits = prompt_ids[1:], result.context_logits
    if entries := result.outputs[0].prompt_logprobs:
        pairs = [(entry, target) for entry, target in zip(entries, targets, strict=False) if target in entry]
        return [read_entry(*pair, num_top) for pair in pairs] if len(pairs) == len(targets) else None
    if logits is None or len(logits) != len(prompt_ids):
        return None
    logprobs = []
    for start in range(0, len(targets), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        logprobs += look_up(logits[:-1][rows].cpu().float().log_softmax(-1), targets[rows], num_top)
    return logprobs


class Scorer:
    """The library finds the logits for a processor or a grammar by the request's place in the batch. That
    is the wrong row if a neighbour asks for a row per prompt token, so the two never share a batch.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.num_placed = 0  # requests of the first kind; add to it only under the lock
        self.lock = asyncio.Lock()

    async def score(
        self, prompt_ids: list[int], num_top: int, salt: str, adapter: Adapter | None
    ) -> list[Logprob] | None:
        """In one pass, or None if that cannot be now. Reused blocks have no logits, so give a new salt."""
        engine = self._engine
        ways: dict[str, Any] = {"prompt_logprobs": max(1, num_top), "return_context_logits": True}
        way = next((name for name in ways if name in engine.native), None)
        async with self.lock:  # one at a time, too: the library reserves no memory for these logits
            while way and self.num_placed and engine.obstacle:  # there is no other way to take
                await asyncio.sleep(0.05)
            if not way or self.num_placed or len(prompt_ids) * engine.vocab_size > _MAX_PROMPT_LOGITS:
                return None
            await engine.probe()
            result = engine.generate(prompt_ids, 1, cache_salt=salt, adapter=adapter, **{way: ways[way]})
            try:
                await result.aresult()
            except asyncio.CancelledError:
                result.abort()
                await engine.probe()
                raise
            return await asyncio.to_thread(read_prompt, result, prompt_ids, num_top)
