"""What an engine group tells the routers of itself, and what a router tells it of each call."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field


class StepLoad(NamedTuple):
    prefill_tokens: int = 0
    attended_pairs: int = 0  # over the prefill tokens, how many tokens each attends to
    decode_sequences: int = 0
    context_tokens: int = 0  # of the decoding sequences together

    @classmethod
    def of(cls, chunks: Iterable[tuple[int, int]], contexts: Iterable[int]) -> "StepLoad":
        """From each prefill chunk's start and end, and each decoding sequence's length."""
        spans, lengths = list(chunks), list(contexts)
        return cls(
            sum(end - start for start, end in spans),
            sum((end - start) * (start + 1 + end) // 2 for start, end in spans),
            len(lengths),
            sum(lengths),
        )


class Timing(Struct, frozen=True, array_like=True):
    """How long some steps took, and their work together."""

    load: StepLoad
    seconds: float
    steps: int = 1


class Ticket(Struct, frozen=True, array_like=True):
    """A router's note on a call."""

    router: int
    number: int  # rises with each of the router's calls
    cached_tokens: int  # of the first sequence, as the router foresaw
    keys: list[int]  # of that sequence's prefixes beyond those
    # With more prefill waiting or more sequences open than these, the router would choose another group.
    max_prefill_tokens: int | None = None
    max_sequences: int | None = None
    token_target_s: float = 0.0
    num_refused: int = 0  # under `max_queue_wait_s`, since its last call. The scaler must hear of them.


class GroupInfo(Struct, frozen=True, kw_only=True):
    """What seldom changes."""

    max_batch_size: int
    max_batch_tokens: int
    kv_tokens: int = 0  # 0 if unknown
    prefix_caching: bool = True
    cache_salt: bytes = b""  # see `salt_seed`
    model_identity: str = ""
    weights: str = ""
    is_open: bool = True  # if not, it turns calls away or holds them, and gets one only if no other is open
    adapters: tuple[str, ...] = ()  # the digests of those that it holds
    adapter_load_s: float = 0.0  # how long it has lately taken to load one
    fetch_token_s: float | None = None  # to get a token's KV from another group; None if it cannot
    lends_prefixes: bool = (
        False  # whatever it has cached. If not, only a prompt that it reads for one answer.
    )


class GroupLoad(Struct, kw_only=True):
    """Every open sequence is `waiting` until its first token, and then `running`."""

    waiting: int = 0
    prefill_tokens: int = 0  # that are still to be computed for them
    attended_pairs: int = 0
    waiting_context: int = 0  # their lengths together
    running: int = 0
    running_context: int = 0
    tokens_left: int = 0  # that all of them are expected to generate yet
    fewest_tokens_left: int = 2**31  # before `max_tokens` ends one of them
    slack: list[int] = []  # as `fleet/timing/slack.py` counts them, once a router has named its target
    kv_tokens_used: int = 0
    flex: int = 0  # open sequences that take only spare capacity; no other field counts them
    answer_tokens: float = 256  # the mean length of an answer that `max_tokens` does not cut short


class GroupReport(Struct, frozen=True, kw_only=True):
    """Its cache changes follow the report numbered before it. A snapshot's follow an empty cache."""

    number: int
    is_snapshot: bool = False
    info: GroupInfo
    load: GroupLoad
    prices: tuple[float, ...] | None = None  # of its fitted `StepModel`, once it has run a step
    total: Timing = Timing(StepLoad(), 0.0, 0)  # of all its steps
    received: dict[int, int] = field(default_factory=dict)  # the last ticket's number, by router
    stored: list[int] = field(default_factory=list)  # keys of prefixes
    removed: list[int] = field(default_factory=list)
