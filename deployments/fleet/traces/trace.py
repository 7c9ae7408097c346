"""A trace in memory, and one line of it on disk."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

VERSION = 1
MAX_TOKENS = 2**24

Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]


class TraceLine(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Mooncake's four fields. Ours adds the others to every line, so that files can be joined."""

    stopline_trace: int | None = None  # the version
    timestamp: float  # in milliseconds
    model: str = ""
    input_length: Tokens
    output_length: Tokens
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None = None
    hash_ids: list[int] = []


class TracedRequest(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    # For the prompt's first full blocks. Two are equal only if the prompts are, up to that block's end.
    prefix_ids: tuple[int, ...] = ()


class Trace(NamedTuple):
    arrivals: list[TracedRequest]  # in order, the first at 0
    block_size: int | None = None  # None if no prompts are known to begin alike

    @property
    def duration_s(self) -> float:
        return self.arrivals[-1].at_s

    def at_speed(self, speed: float) -> "Trace":
        return self._replace(arrivals=[each._replace(at_s=each.at_s / speed) for each in self.arrivals])
