"""What passes between a postprocessor, an engine replica and its rank 0."""

from typing import Literal

from msgspec import Raw, Struct, field

from stopline.deployments.messages.job import Loan, SequenceRequest
from stopline.deployments.messages.reports import Ticket, Timing
from stopline.deployments.messages.request import Failure, QueueKey

PromptSource = Literal["local", "prefill", "neighbour"]


class Packed(Struct, frozen=True, array_like=True):
    """Sequences as `packing` writes them."""

    values: dict[int, tuple[str, Raw]]  # a field's name and its value, by number
    sequences: dict[int, list[int]]  # the numbers of each one's values


class EngineCall(Struct, frozen=True, kw_only=True):
    request_id: str
    model_identity: str
    weights: str | None  # once some tokens are made, the weights that made them
    packed: Packed  # its keys come back as `Output.sequence`
    queue_key: QueueKey = QueueKey()
    has_rounds: bool = False  # the call stays open for a `Round` once its sequences have ended
    trace: dict[str, str] = field(default_factory=dict)
    ticket: Ticket | None = None
    loan: Loan | None = None


class Logprob(Struct, frozen=True, array_like=True):
    """A token's score under the model's own distribution, with the likeliest `(id, logprob)` pairs."""

    value: float
    top: list[tuple[int, float]]
    rank: int | None = None  # the likeliest token's is 1; every engine gives it for a prompt's tokens


class Admission(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a sequence began."""

    cached_tokens: int = 0
    fetched_tokens: int = 0  # those of them that came from another group
    source: PromptSource = "local"  # the kind of that group, which the postprocessor adds
    queued_s: float = 0.0
    prompt_logprobs: list[Logprob] | None = None  # for each prompt token but the first
    # The replica adds these of its group.
    weights: str | None = None
    weight_version: str | None = None  # where they can be updated
    max_seq_len: int | None = None


class Output(Struct, array_like=True, omit_defaults=True):
    """A sequence's new tokens, the ending id included. Nothing follows `finished` or a `failure`."""

    sequence: int
    token_ids: list[int]
    finished: bool = False
    logprobs: list[Logprob] | None = None
    admission: Admission | None = None  # on the sequence's first output
    failure: Failure | None = None
    vector: bytes | None = None  # what `Pooling` asked for, in little-endian float32
    loan: Loan | None = None  # of a sequence that `is_lending`. It has an admission, as does the next output.


class Cancel(Struct, frozen=True, array_like=True, tag=True):
    """Sent back against the flow of outputs: the answer has ended, and the engine does not know it."""

    sequence: int
    num_tokens: int  # how many of its tokens counted


class Round(Struct, frozen=True, array_like=True, tag=True):
    """Sent back likewise: the call's next sequences. With none, the call ends."""

    packed: Packed


Feedback = Cancel | Round


class Warmth(Struct, frozen=True):
    """What a group tells a new one of its cache."""

    model_identity: str
    weights: str
    cache_salt: bytes
    terms: bytes | None  # of a `Loan`
    prefixes: list[SequenceRequest]  # the hottest first


# Between an engine replica and its rank 0.


class Submit(Struct, frozen=True, tag=True):
    packed: Packed


class Abort(Struct, frozen=True, tag=True):
    sequences: list[int]


class Ready(Struct, frozen=True, tag=True):
    description: str  # for the log: device, precision, cache size
    max_seq_len: int | None = None  # from a backend that settles it as it loads


class Fatal(Struct, frozen=True, tag=True):
    reason: str


class EngineStats(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0  # held by live sequences, not merely cached
    kv_blocks_total: int = 0
    preemptions: int = 0  # since the start
    block_size: int = 0  # in tokens


class Lending(Struct, frozen=True, array_like=True):
    """A group moves KV to and from others."""

    terms: bytes | None  # of a `Loan` of anything in its cache, if it makes those
    token_s: float  # how long it takes to fetch


class Step(Struct, frozen=True, tag=True, omit_defaults=True):
    """One engine step. Even without outputs it shows that the group is making progress."""

    outputs: list[Output]
    stats: EngineStats
    # What has happened since the last one, for the group's reports.
    timings: list[Timing] = []
    cache: dict[int, bool] = {}  # whether each of these prefixes is now held, by its key
    adapters: tuple[tuple[str, ...], float] | None = None  # on a change: those held, and a load's seconds
    lending: Lending | None = None  # at the start, and on a change
