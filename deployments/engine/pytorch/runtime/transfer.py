"""The only ways in which a step's data reaches the device and comes back. Neither waits for the device.

All work is queued on one stream. So a buffer may be refilled while the step before has yet to read it: the
copy comes after that step. Host memory has no such order, so each copy has a pinned block of its own. It
comes from torch's pinned allocator, which hands a block out again only when the copy that used it is done.
"""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is aligned to less

Group = Sequence[np.ndarray]


def _find_offsets(groups: Sequence[Group]) -> list[int]:
    sizes = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in chain(*groups))
    return list(accumulate(sizes, initial=0))


def count_bytes(*groups: Group) -> int:
    return _find_offsets(groups)[-1]


class TransferBuffer:
    """Device memory that each step refills. It moves only to grow."""

    def __init__(self, device: torch.device, num_bytes: int = 0) -> None:
        self._bytes = torch.empty(num_bytes, dtype=torch.uint8, device=device)

    def __len__(self) -> int:
        return len(self._bytes)

    def fill(self, *groups: Group) -> None:
        """One copy. An array's place depends only on the sizes of those before it."""
        *offsets, size = _find_offsets(groups)
        if size > len(self._bytes):
            with torch.inference_mode(False):
                self._bytes = self._bytes.new_empty(2 * size)
        staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._bytes.is_cuda)
        memory = staged.numpy()
        for array, offset in zip(chain(*groups), offsets, strict=True):
            np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
        self._bytes[:size].copy_(staged, non_blocking=True)

    def upload(self, *groups: Group) -> list[list[Tensor]]:
        """Fills the buffer, and returns the arrays as views of it."""
        self.fill(*groups)
        offsets = iter(_find_offsets(groups))
        return [[self._view(array, next(offsets)) for array in group] for group in groups]

    def _view(self, array: np.ndarray, offset: int) -> Tensor:
        dtype = getattr(torch, array.dtype.name)
        return self._bytes[offset : offset + array.nbytes].view(dtype).view(array.shape)


class Download:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._host.copy_(tensor, non_blocking=True)
        self._arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait(self) -> np.ndarray:
        """Waits for this copy alone, not for the work that was queued after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._host.numpy()
