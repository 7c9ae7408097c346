"""A request, as the ranks hold it."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from .result import Response
from .sampler import Matcher

GLOBAL_SEED = 42


@dataclass(eq=False)
class Request:
    id: int
    prompt: list[int]
    params: Any
    streaming: bool
    salt: str | None
    lora: Any
    disaggregated: Any = None
    arrived_at: float = field(default_factory=time.monotonic)
    room: int = 0  # for its answer
    made: list[int] = field(default_factory=list)
    is_context: bool = True  # until its first token, and again after a pause
    context: list[int] = field(default_factory=list)  # what the model sees
    num_computed: int | None = None  # None while it is queued or paused
    num_cached: int = 0
    chunk: int = 0  # its tokens in this step, while `is_context`
    context_rows: list[Any] = field(default_factory=list)
    num_recorded: int = 0  # under overlap, the host has yet to see the last step's tokens
    unsent: Response | None = None
    generator: Any = field(default_factory=torch.Generator)
    matcher: Matcher | None = None

    @property
    def wants_context(self):
        return self.params.return_context_logits or self.params.prompt_logprobs is not None

    @property
    def kind(self):
        return self.disaggregated and self.disaggregated.request_type

    @property
    def tokens(self):
        return self.prompt + self.made

    @property
    def has_blocks(self):
        return self.num_computed is not None

    def start(self, default_seed):
        self.context = self.context or list(self.prompt)
        self.generator.manual_seed(default_seed if self.params.seed is None else self.params.seed)

    def pause(self, max_length):
        """It comes back as a prompt, in a new slot: its grammar and its seed's stream start again."""
        self.is_context, self.num_computed, self.context = True, None, self.tokens[:max_length]
