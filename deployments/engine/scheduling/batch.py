"""The seam between the scheduler, which handles no tensors, and the model, which knows no requests."""

from msgspec import Struct

BLOCK_SIZE = 16
NO_STATE = -1  # as the slot to read: the zeros from which a sequence starts


class ImageRows(Struct, frozen=True, array_like=True):
    """The part of one picture that lies in a chunk. Places count from the chunk's first token."""

    start: int
    end: int
    slots: list[int]  # the places that take features
    features: bytes  # a row for each slot, in the model's precision
    runs: list[tuple[int, int]]  # ranges whose tokens also see the later ones; each ends within the chunk
    positions: list[list[int]]  # from `start` to `end` on each rotary axis, if there are several
    shift: int  # added to the positions of the tokens after it


class Chunk(Struct, frozen=True, array_like=True):
    """The tokens that one sequence computes in this step."""

    token_ids: list[int]
    start: int  # the first token's position; keys and values before it are in the cache
    blocks: list[int]  # position `p` lives in slot `p % block_size` of `blocks[p // block_size]`
    num_logits: int  # how many of the last tokens need logits; 0 in the middle of a prompt
    # Layers with a window have blocks of their own. Entries that the window has left mean nothing.
    window_blocks: dict[int, list[int]] = {}
    state: tuple[int, int] | None = None  # the slots that recurrent layers read and write
    is_long: bool = False  # whether the sequence, which may go on after the chunk, exceeds `rotary_limit`
    adapter: str = ""  # the digest of a LoRA adapter that the ranks hold
    shift: int = 0  # what the pictures before the chunk add to its rotary positions
    image_rows: list[ImageRows] = []

    def table(self, window: int | None) -> list[int]:
        """The blocks of the layers that have this window."""
        return self.window_blocks.get(window or 0, self.blocks)


class Capacity(Struct, frozen=True):
    """What a model's cache holds, for the scheduler to allot."""

    num_blocks: int
    window_blocks: dict[int, int] = {}  # how many more for each window
    num_states: int = 0  # slots, if the model has recurrent state
    rotary_limit: int | None = None  # a longer sequence has other rotary frequencies, at all its positions
    block_size: int = BLOCK_SIZE
    min_batch_tokens: int = 0  # a step must have room for the tokens of a picture that see each other
    max_resumed_tokens: int | None = None  # of a chunk that goes on from a state

    def count(self, window: int | None) -> int:
        """The blocks of a layer that has this window."""
        return self.window_blocks.get(window or 0, self.num_blocks)
