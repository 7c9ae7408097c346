"""How many tokens one call to the library asks for.

The library reserves blocks for all of them before it starts, so a chat that may fill the context would keep
others out. Its other policy pauses requests instead, but on 1.2 cuts a paused one to 2,048 tokens, and with
pipeline stages never frees it. So a long answer is several calls, each on the cached blocks of the last.
"""

from stopline.deployments.engine.tensorrt.engine import Engine
from stopline.deployments.engine.tensorrt.native import Native

_MIN_TOKENS = 32
_MAX_SCORED_TOKENS = 512  # on 1.2, each response carries all the call's logprobs so far
_GRAMMARS_PER_CACHE = 100


def size_slice(engine: Engine, native: Native | None, length: int, room: int) -> int:
    """For a sequence that has `length` tokens, and may get `room` more."""
    asked = native.parameters if native else {}
    is_guided = "guided_decoding" in asked
    if not engine.cache_tokens or "seed" in asked or (is_guided and engine.obstacle):
        return room  # the library would start its seed or its grammar again
    # A full batch of short sequences reserves half the cache. Longer ones grow by a quarter, so that even
    # with no cached blocks all their prefills cost only a few times the last.
    count = max(engine.cache_tokens // (2 * engine.num_places) - length, length // 4, _MIN_TOKENS)
    if is_guided:  # what follows this call is left to the slower processor
        count = max(count, engine.cache_tokens // _GRAMMARS_PER_CACHE)
    if "logprobs" in asked and engine.release == "1.2":
        count = min(count, _MAX_SCORED_TOKENS)
    return min(count, room) if length + count <= engine.max_prompt_len else room
