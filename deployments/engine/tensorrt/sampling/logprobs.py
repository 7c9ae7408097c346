"""Reads logprobs out of the library's results."""

from typing import Any

from stopline.deployments.engine.logits.scores import look_up
from stopline.deployments.messages import Logprob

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
