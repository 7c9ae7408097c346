"""The seam between the scheduler, which handles no tensors, and the model, which knows no requests."""

from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    import torch


class Chunk(Struct, frozen=True, array_like=True):
    """The tokens that one sequence computes in this step."""

    token_ids: list[int]
    start: int  # the first token's position; keys and values before it are in the cache
    blocks: list[int]  # position `p` lives in slot `p % block_size` of `blocks[p // block_size]`
    num_logits: int  # how many of the last tokens need logits; 0 in the middle of a prompt


class Model(Protocol):
    """A model split over the ranks, as rank 0 sees it."""

    description: str
    vocab_size: int
    block_size: int
    num_blocks: int

    def forward(self, chunks: list[Chunk]) -> "torch.Tensor":
        """Runs one step on every rank. Returns float32 logits, `[sum of num_logits, vocab_size]`.

        Each layer stores all chunks' keys and values before it attends, so a chunk may read blocks that
        another chunk of the same step fills. The caller may overwrite the logits until its next call.
        """

    def close(self) -> None:
        """Lets the other ranks exit."""
