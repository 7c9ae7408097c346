"""The same matrix of each of a layer's experts, multiplied in one native call."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.cpu.bindings import (
    EXPERT_PARTS,
    ExpertRows,
    Library,
    Matrix,
)
from stopline.deployments.engine.pytorch.kernels.cpu.linear import Format, RowBuffer


class ExpertMatrices:
    """It points into the experts' weights, and copies none."""

    def __init__(self, experts: Sequence[Sequence[Matrix]], library: Library) -> None:
        """Each expert has parts whose outputs lie side by side. They must be `are_alike`."""
        self.table = (Matrix * (EXPERT_PARTS * len(experts)))()
        for index, parts in enumerate(experts):
            for place, part in enumerate(parts, EXPERT_PARTS * index):
                self.table[place] = part
        self.format = Format(experts[0][0].format)
        self.num_inputs = experts[0][0].num_inputs
        self.num_outputs = sum(part.num_outputs for part in experts[0])
        self._library = library

    @staticmethod
    def are_alike(experts: Sequence[Sequence[Matrix]]) -> bool:
        shapes = {tuple((part.format, part.num_outputs) for part in parts) for parts in experts}
        return len(shapes) == 1 and 0 < len(experts[0]) <= EXPERT_PARTS

    def multiply(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """The rows are sorted by expert, and `counts` has each one's number of them."""
        spans = enumerate(zip(accumulate(counts, initial=0), counts, strict=False))
        runs = [ExpertRows(expert, first, count) for expert, (first, count) in spans if count]
        inputs = RowBuffer(rows.contiguous(), self.format)
        outputs = RowBuffer(torch.empty(len(rows), self.num_outputs))
        table = (ExpertRows * len(runs))(*runs)
        self._library.linears(self.table, table, len(runs), inputs.rows, len(rows), outputs.rows)
        return outputs.tensor
