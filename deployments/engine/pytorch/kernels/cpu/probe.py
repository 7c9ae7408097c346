"""Runs every form of every kernel on small inputs, to compare one build of them with another."""

from collections.abc import Iterator

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer, Scoring
from stopline.deployments.engine.pytorch.kernels.cpu.attention import NativeCache
from stopline.deployments.engine.pytorch.kernels.cpu.bindings import Library
from stopline.deployments.engine.pytorch.kernels.cpu.draw import NativeDraw
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Arena, Format, PackedLinear
from stopline.deployments.engine.scheduling.batch import Capacity, Chunk
from stopline.deployments.messages import Sampling

_HEIGHTS = (*range(1, 10), 16, 19)  # every height of tile in registers, and then several tiles
_CONTEXT_TOKENS = 500  # several segments, and with the queries that follow more than a span


def find_difference(library: Library, reference: Library) -> str | None:
    """Names the first result that differs by more than rounding."""
    for (name, found), (_, expected) in zip(_compute(library), _compute(reference), strict=True):
        if not (found - expected).abs().max() <= 1e-4 * expected.abs().max():
            return name
    return None


def _compute(library: Library) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    # Sizes that end within a panel and a group, and rows that make the largest integer products.
    weight, bias, x, arena = randn(150, 85), randn(150), randn(max(_HEIGHTS), 85), Arena()
    weight[0], x[1], x[2, 1::2] = 1, -1, 0
    for form in Format:
        linear = PackedLinear(weight, bias, form, library, arena)
        yield f"{form.name} weights", linear.rows(torch.arange(len(weight)))
        for rows in _HEIGHTS:
            yield f"{form.name} products of {rows} rows", linear(x[:rows])

    scorings = (Scoring(0.2, None, None), Scoring(0.2, 40, 2.0))
    layers = [AttentionLayer(2, 2, 40, 40, scoring) for scoring in scorings]
    blocks = list(reversed(range(40)))
    for dtype in (torch.float32, torch.float16):
        cache, start = NativeCache(layers, Capacity(len(blocks)), dtype, library), 0
        for rows in (_CONTEXT_TOKENS, *_HEIGHTS):
            attend = cache.begin_step([Chunk([0] * rows, start, blocks, 0)])
            for index in range(len(layers)):
                yield f"attention of {rows} queries in {dtype}", attend(index, *randn(3, rows, 2, 40))
            start += rows

    limits = [Sampling(temperature=0), Sampling(seed=0, top_k=9), Sampling(seed=1, top_p=0.8, min_p=0.01)]
    yield "draws", torch.tensor(NativeDraw(library)(randn(9, 300), limits * 3, range(9)))
