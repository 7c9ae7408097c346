"""Runs each path of the library once, so that no request waits for a compiler, and sees what it honours.

Its sampler takes every field and silently ignores some, which ones depending on the release candidate, its
FlashInfer and the speculative mode. Each trial here has an outcome that does not depend on the model.
"""

import contextlib
import itertools
import secrets
from collections.abc import Callable
from typing import Any

import torch

from stopline.deployments.engine.tensorrt.llm.client import (
    GREEDY,
    GuidedDecodingParams,
    LibraryClient,
    LibraryRequestError,
)
from stopline.deployments.engine.tensorrt.sampling.logprobs import read_prompt
from stopline.deployments.engine.tensorrt.sampling.support import PENALTIES
from stopline.deployments.messages import Sampling
from stopline.deployments.messages.errors import RequestError

_UNIFORM = Sampling(temperature=1e4)
_LENGTH = 4
_DECISIVE = 1e3  # outweighs any logit
_MAX_DISCARDED, _DISCARDED_AT_ONCE = 1024, 16


def warm_up(library: LibraryClient) -> frozenset[str]:
    """The fields that work natively. It blocks, so call it outside the event loop."""

    def run(sampling: Sampling = GREEDY, **extra: Any) -> Any:
        return library.generate([0], _LENGTH, sampling, **extra).result().outputs[0]

    plain = run().token_ids
    library.measure_memory()  # before any request that might not fit
    for top_k, top_p in itertools.product((0, 2), (1.0, 0.5)):
        run(Sampling(top_k=top_k, top_p=top_p))

    def penalizes() -> bool:
        up, down = (run(presence_penalty=way * _DECISIVE, prompt_ignore_length=1) for way in (-1, 1))
        return up.token_ids == plain[:1] * _LENGTH and len(set(down.token_ids)) == _LENGTH

    def biases() -> bool:
        bias = torch.zeros(library.vocab_size)
        bias[token_id := (plain[0] + 1) % library.vocab_size] = _DECISIVE
        return bool(run(embedding_bias=bias).token_ids == [token_id] * _LENGTH)

    def seeds() -> bool:  # some releases give a whole batch the seed of its first row
        alone = run(_UNIFORM, seed=1)
        neighbour = library.generate([0], min(16 * _LENGTH, library.max_seq_len - 1), _UNIFORM, seed=2)
        beside = run(_UNIFORM, seed=1)
        neighbour.result()
        return bool(alone.token_ids == beside.token_ids)

    def guides() -> bool:
        grammar = GuidedDecodingParams(grammar=f"start: <[{(token_id := int(not plain[0]))}]>+")
        return bool(library.guided and run(guided_decoding=grammar).token_ids[0] == token_id)

    def scores_the_drawn() -> bool:  # some give the likeliest tokens alone
        made = run(_UNIFORM, logprobs=1)
        return all(each in entry for each, entry in zip(made.token_ids, made.logprobs, strict=True))

    def scores_a_prompt(**way: Any) -> bool:
        result = library.generate([0, 1, 0], 1, cache_salt=secrets.token_hex(16), **way).result()
        return read_prompt(result, [0, 1, 0], 0) is not None

    trials: dict[tuple[str, ...], Callable[[], bool]] = {
        PENALTIES: penalizes,
        ("seed",): seeds,
        ("min_p",): lambda: run(_UNIFORM, min_p=1.0).token_ids == plain,
        ("bad_token_ids",): lambda: plain[0] not in run(bad_token_ids=plain[:1]).token_ids,
        ("grammar",): guides,
    }
    if library.config.prebuilt_folder or library.release.biases_any_row:
        trials["logit_bias", "allowed_token_ids"] = biases
    if not (library.config.is_speculative or library.config.prebuilt_folder):
        trials["logprobs",] = scores_the_drawn
        trials["greedy logprobs",] = lambda: bool(run(logprobs=1).logprobs)
        trials["prompt_logprobs",] = lambda: scores_a_prompt(prompt_logprobs=1)
        trials["return_context_logits",] = lambda: scores_a_prompt(return_context_logits=True)
    # Bans turn to the processor once they would matter, so they need it in reserve.
    native = set() if library.obstacle else {"bad_words", "bad_token_sequences", "min_tokens"}
    for names, trial in trials.items():
        with contextlib.suppress(RequestError, LibraryRequestError, ValueError):
            native.update(names if trial() else ())
    if "seed" not in native:
        _discard_draws(library)
    if not library.obstacle:  # its stream starts again at each slice or pause, and the processor's goes on
        native.discard("seed")
    run()  # no trial has broken it
    return frozenset(native)


def _discard_draws(library: LibraryClient) -> None:
    """A sampler that ignores seeds has one generator, which starts alike in every group. This moves it on."""
    total = 1 + secrets.randbelow(_MAX_DISCARDED)
    counts = [min(left, _DISCARDED_AT_ONCE) for left in range(total, 0, -_DISCARDED_AT_ONCE)]
    for result in [library.generate([0], count, _UNIFORM) for count in counts]:
        result.result()
