"""How many tokens one call to the library asks for.

The library reserves blocks for all of them before it starts, so a chat that may fill the context would keep
others out. Its other policy pauses requests instead, but on 1.2 cuts a paused one to 2,048 tokens, and with
pipeline stages never frees it. So a long answer is several calls, each on the cached blocks of the last.
"""

from stopline.deployments.engine.tensorrt.llm.client import LibraryClient
from stopline.deployments.engine.tensorrt.requests.native import NativeSampling

_MIN_TOKENS = 32
_AMPLE_TOKENS = 2048  # beside which the steps that are lost between two calls do not count
_MAX_SCORED_TOKENS = 512
_GRAMMARS_PER_CACHE = 100


def size_slice(
    library: LibraryClient, native: NativeSampling | None, length: int, room: int, num_reserved: int
) -> int:
    """For a sequence that has `length` tokens and may get `room` more, while others have `num_reserved`."""
    asked = native.parameters if native else {}
    is_guided = "guided_decoding" in asked
    if not library.cache_tokens or "seed" in asked or (is_guided and library.obstacle):
        return room  # the library would start its seed or its grammar again
    # A full batch of short sequences reserves half the cache. Longer ones grow by a quarter, so that even
    # with no cached blocks all their prefills cost only a few times the last.
    count = max(library.cache_tokens // (2 * library.num_places) - length, length // 4, _MIN_TOKENS)
    # Each call begins with a prefill, which takes its batch off the CUDA graphs. So idle cache is put to use.
    count = max(count, min((library.cache_tokens // 2 - num_reserved - length) // 8, _AMPLE_TOKENS))
    if is_guided:  # what follows this call is left to the slower processor
        count = max(count, library.cache_tokens // _GRAMMARS_PER_CACHE)
    if "logprobs" in asked and library.release.repeats_logprobs:
        count = min(count, _MAX_SCORED_TOKENS)
    return min(count, room) if length + count <= library.max_prompt_len else room
