"""Any of the caches as a `BlockMemory`, which reads and writes whole blocks as rows of bytes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stopline.deployments.engine.transfer.rows import Layout, RowPart, Rows, count_row_bytes


class CacheRows:
    """On a GPU every thread queues on the default stream, which orders a copy among the steps."""

    def __init__(
        self, kind: str, tensors: Sequence[tuple[int, int, Tensor]], device: torch.device, *, uses_numpy: bool
    ) -> None:
        """Each tensor is a `[blocks, heads, ...]` view, and comes with its pool and its first head.

        In main memory use numpy, which copies on the calling thread alone. torch would take the steps' cores.
        """
        shapes = [(pool, str(tensor.dtype), *tensor.shape[2:]) for pool, _, tensor in tensors]
        self.kind = f"{kind} {len(shapes)} x {list(dict.fromkeys(shapes))}"
        self.layout: Layout = {0: []}
        self._device, self._uses_numpy = device, uses_numpy
        self._views: defaultdict[int, list[Any]] = defaultdict(list)
        for pool, first_head, tensor in tensors:
            view = tensor.view(torch.uint8)
            self.layout.setdefault(pool, []).append(RowPart(first_head, view.shape[1], view[0, 0].numel()))
            self._views[pool].append(view.numpy() if uses_numpy else view)

    def read(self, pool: int, blocks: list[int]) -> Rows:
        shape = len(blocks), count_row_bytes(self.layout[pool])
        if self._uses_numpy:
            return self._gather(pool, np.array(blocks, np.intp), np.empty(shape, np.uint8))
        rows = torch.empty(shape, dtype=torch.uint8, device=self._device)
        return self._gather(pool, self._upload(np.array(blocks, np.int64)), rows).cpu().numpy()

    def write(self, pool: int, blocks: list[int], rows: Rows) -> None:
        places, source = self._upload(np.array(blocks, np.int64)), self._upload(rows)
        for view, columns in self._list_columns(pool):
            view[places] = source[:, columns].reshape(len(blocks), *view.shape[1:])

    def _gather(self, pool: int, places: Any, rows: Any) -> Any:
        for view, columns in self._list_columns(pool):
            rows[:, columns] = view[places].reshape(len(places), columns.stop - columns.start)
        return rows

    def _upload(self, array: np.ndarray) -> Any:
        return array if self._uses_numpy else torch.from_numpy(array).to(self._device)

    def _list_columns(self, pool: int) -> Iterator[tuple[Any, slice]]:
        start = 0
        for view, part in zip(self._views[pool], self.layout[pool], strict=True):
            yield view, slice(start, start := start + part.num_heads * part.head_bytes)
