"""TensorRT-LLM's two-row form of a list of token sequences.

The first row is all the ids joined, padded with 0. The second is where each sequence ends, padded
with -1. So (5, 6) and (9,) are the rows (5, 6, 9) and (2, 3, -1).
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise, takewhile

from stopline.app.api.triton.tensors import Tensor
from stopline.deployments.messages.errors import RequestError


def unpack(name: str, values: list[int]) -> tuple[tuple[int, ...], ...]:
    """`values` is the two rows, one after the other."""
    width, is_odd = divmod(len(values), 2)
    spans = list(pairwise([0, *takewhile(lambda end: end != -1, values[width:])]))
    if is_odd or not all(start <= end <= width for start, end in spans):
        raise RequestError(f"{name} must be two rows: token ids, and rising offsets at which words end", name)
    return tuple(tuple(values[start:end]) for start, end in spans if start < end)


def pack(batch: Sequence[Sequence[list[int]]]) -> Tensor:
    """Shape [batch, 2, width], from each row's token sequences."""
    width = max(1, *(sum(map(len, words)) for words in batch))
    values: list[int] = []
    for words in batch:
        ids = [token_id for word in words for token_id in word]
        ends = list(accumulate(len(word) for word in words if word))
        values += [*ids, *[0] * (width - len(ids)), *ends, *[-1] * (width - len(ends))]
    return Tensor("INT32", (len(batch), 2, width), values)
