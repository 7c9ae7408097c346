"""Reads logprobs from the library's results."""

from typing import Any

from stopline.deployments.engine.logits.scores import look_up
from stopline.deployments.engine.tensorrt.engine import Engine
from stopline.deployments.errors import RequestError, ServingError
from stopline.deployments.messages import Logprob

_MAX_PROMPT_LOGITS = 2**29  # 2 GiB on a GPU, where running out of memory fails every request
_ROWS_AT_ONCE = 64


def read_entry(entry: dict[int, Any], token_id: int, num_top: int) -> Logprob:
    """An entry holds the likeliest tokens and perhaps the chosen one, in no promised order."""
    pairs = sorted(((each_id, each.logprob) for each_id, each in entry.items()), key=lambda pair: -pair[1])
    # Only a greedy choice can be absent, by losing a tie with the first.
    value = entry[token_id].logprob if token_id in entry else pairs[0][1]
    return Logprob(value, pairs[:num_top])


def check_prompt(engine: Engine, prompt_ids: list[int]) -> None:
    most = _MAX_PROMPT_LOGITS // engine.vocab_size
    if len(prompt_ids) > most:
        raise RequestError(
            f"The prompt has {len(prompt_ids)} tokens, but this server gives prompt_logprobs for {most}.",
            "prompt_logprobs",
        )


def prompt_parameters(engine: Engine, num_top: int) -> dict[str, Any]:
    if engine.setup.release.scores_unlikely_tokens:
        return {"prompt_logprobs": max(1, num_top)}
    return {"return_context_logits": True}


def read_prompt(engine: Engine, result: Any, prompt_ids: list[int], num_top: int) -> list[Logprob]:
    """Row `i` predicts token `i + 1`. Slow, so keep it off the event loop."""
    targets = prompt_ids[1:]
    if engine.setup.release.scores_unlikely_tokens:
        pairs = list(zip(result.outputs[0].prompt_logprobs or [], targets, strict=False))
        if len(pairs) == len(targets) and all(target in entry for entry, target in pairs):
            return [read_entry(entry, target, num_top) for entry, target in pairs]
    elif result.context_logits is not None and len(result.context_logits) == len(prompt_ids):
        logits, logprobs = result.context_logits[:-1, : engine.vocab_size], []
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            logprobs += look_up(logits[rows].cpu().float().log_softmax(-1), targets[rows], num_top)
        return logprobs
    raise ServingError("internal", "TensorRT-LLM did not score every token of the prompt.")
