"""Logprobs from the library, and the scoring of a prompt in one pass."""

import asyncio
from typing import Any

from stopline.deployments.engine.logits.scores import look_up
from stopline.deployments.engine.tensorrt.engine import Engine
from stopline.deployments.engine.tensorrt.gate import Gate
from stopline.deployments.messages import Adapter, Logprob

_MAX_PROMPT_LOGITS = 2**29  # 2 GiB, which cross to this process
_BYTES_PER_LOGIT = 14  # on the GPU, with the library's copies. Running out there fails every request.
_ROWS_AT_ONCE = 64


def read_entry(entry: dict[int, Any], token_id: int, num_top: int) -> Logprob:
    """An entry holds the likeliest tokens and perhaps the chosen one, in no promised order."""
    pairs = sorted(((each_id, each.logprob) for each_id, each in entry.items()), key=lambda pair: -pair[1])
    if (own := entry.get(token_id)) is None:  # only a greedy choice can be, by losing a tie with the first
        return Logprob(pairs[0][1], pairs[:num_top], 1)
    return Logprob(own.logprob, pairs[:num_top], own.rank)


def read_prompt(result: Any, prompt_ids: list[int], num_top: int) -> list[Logprob] | None:
    """None unless every token is scored. Row `i` predicts token `i + 1`. Slow, so keep it off the loop."""
    targets, logits = prompt_ids[1:], result.context_logits
    if entries := result.outputs[0].prompt_logprobs:
        pairs = [(entry, target) for entry, target in zip(entries, targets, strict=False) if target in entry]
        scores = [read_entry(*pair, num_top) for pair in pairs]
        return scores if len(scores) == len(targets) and all(each.rank for each in scores) else None
    if logits is None or len(logits) != len(prompt_ids):
        return None
    logprobs = []
    for start in range(0, len(targets), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        logprobs += look_up(logits[:-1][rows].cpu().float().log_softmax(-1), targets[rows], num_top)
    return logprobs


def _count_affordable_logits(engine: Engine) -> int:
    """The library reserves no memory for them. Adapters may take half of what is spare."""
    num_bytes = engine.spare_bytes * (1 if engine.config.has_adapters else 2) // 3
    return min(_MAX_PROMPT_LOGITS, num_bytes // _BYTES_PER_LOGIT if engine.spare_bytes else 2**27)


async def score_prompt(
    engine: Engine, gate: Gate, prompt_ids: list[int], num_top: int, salt: str, adapter: Adapter | None
) -> list[Logprob] | None:
    """In one pass, or None if that cannot be now. Reused blocks have no logits, so give a new salt."""
    ways: dict[str, Any] = {"prompt_logprobs": max(1, num_top), "return_context_logits": True}
    way = next((name for name in ways if name in engine.native), None)
    if not way or len(prompt_ids) * engine.vocab_size > _count_affordable_logits(engine):
        return None
    async with gate.scoring_turn() as is_safe:
        if not is_safe:
            return None
        async with gate.shut():
            result = engine.generate(prompt_ids, 1, cache_salt=salt, adapter=adapter, **{way: ways[way]})
            try:
                await result.aresult()
            except asyncio.CancelledError:
                result.abort()
                await engine.probe()
                raise
        return await asyncio.to_thread(read_prompt, result, prompt_ids, num_top)
