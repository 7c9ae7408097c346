"""One sequence's state inside the engine."""

from typing import Any, Protocol

from stopline.deployments.engine.scheduling.image_layout import NO_IMAGES
from stopline.deployments.messages import Admission, Logprob, SequenceRequest
from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError


class LogitRules(Protocol):
    """What a sampler asks of a sequence's rules. Their tensors are no concern of the scheduler."""

    @property
    def is_complete(self) -> bool: ...

    def apply(self, logits: Any) -> None: ...

    def describe(self) -> Any: ...

    def advance(self, token_id: int) -> None: ...


class Sequence:
    def __init__(self, sequence_id: int, request: SequenceRequest) -> None:
        self.id = sequence_id
        self.request = request
        self.token_ids = request.prompt_ids + request.output_ids
        self.max_length = len(request.prompt_ids) + request.max_tokens
        self.adapter = request.adapter.digest if request.adapter else ""
        self.images = NO_IMAGES  # until they are encoded, which is before it is queued

        # The scheduler's.
        self.queued_at = 0.0
        self.waited_s: float | None = None  # for its last turn
        self.num_computed = 0  # tokens whose keys and values are in `blocks`
        self.blocks: list[int] = []
        self.window_blocks: dict[int, list[int]] = {}
        self.state: tuple[int, int] | None = None
        self.is_long = False
        self.block_hashes: list[bytes] = []
        self.prefix_hashes: list[int] = []  # as routers name its prefixes
        self.num_published = 0  # blocks
        self.queued_s: float | None = None  # set, like `num_cached`, when it first runs
        self.num_cached = 0
        self.fetched = range(0)  # the tokens whose blocks came from another group for its sake

        # The sampler's.
        self.rules: LogitRules | None = None
        self.prompt_logprobs: list[Logprob] | None = None if request.sampling.prompt_logprobs is None else []
        self.has_output = False

    def check_length(self, max_seq_len: int) -> None:
        """A sequence that the cache cannot hold would block the queue for ever."""
        if not self.request.prompt_ids:
            raise RequestError("The prompt is empty.", "prompt")
        if (length := max(len(self.token_ids), self.max_length)) > max_seq_len:
            raise RequestError(
                f"The prompt and max_tokens come to {length} tokens; the engine holds {max_seq_len}.",
                "max_tokens",
                CONTEXT_OVERFLOW,
            )

    @property
    def admission(self) -> Admission:
        return Admission(
            cached_tokens=self.num_cached,
            fetched_tokens=len(range(self.fetched.start, min(self.fetched.stop, self.num_cached))),
            queued_s=self.queued_s or 0.0,
            prompt_logprobs=self.prompt_logprobs,
        )

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def num_known(self) -> int:
        """All its tokens but a placeholder for one that is still being drawn."""
        return len(self.token_ids) - (self.token_ids[-1] < 0)

    @property
    def num_unscored(self) -> int:
        """Prompt tokens that still need a logprob. The first token has none."""
        if self.prompt_logprobs is None:
            return 0
        return len(self.request.prompt_ids) - 1 - len(self.prompt_logprobs)

    @property
    def first_logits_position(self) -> int:
        """The first token whose logits are needed. It has to be computed even if it is cached."""
        if num_unscored := self.num_unscored:
            return len(self.request.prompt_ids) - 1 - num_unscored
        return len(self.token_ids) - 1
