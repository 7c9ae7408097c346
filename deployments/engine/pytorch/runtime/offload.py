"""Moves all that an object holds on a device to main memory, and back into the very same tensors."""

import gc
from collections.abc import Iterator
from types import FunctionType, ModuleType

import torch
from torch import Tensor, UntypedStorage

_LEAST_BYTES = 2**18  # smaller ones stay, among them the constants that libraries share between models


class Offloaded:
    """Tensors get other addresses when they come back, so CUDA graphs must be captured again."""

    def __init__(self, owner: object, device: torch.device) -> None:
        self._copies: list[tuple[UntypedStorage, UntypedStorage]] = []
        for tensor in _find_tensors(owner):
            if tensor.device == device and type(tensor) in (Tensor, torch.nn.Parameter):
                storage = tensor.untyped_storage()
                if storage.nbytes() >= _LEAST_BYTES and storage.resizable():
                    self._copies.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))
                    storage.resize_(0)

    def restore(self) -> None:
        """If the device has no room, this raises and takes none."""
        try:
            for storage, copy in self._copies:
                storage.resize_(copy.nbytes()).copy_(copy)
        except BaseException:
            for storage, _ in self._copies:
                storage.resize_(0)
            raise


def _find_tensors(owner: object) -> Iterator[Tensor]:
    seen, pending = {id(owner): owner}, [owner]
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            yield item
        # Not into modules and classes, from which all of the process can be reached.
        children = (item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
        for child in children:
            if id(child) not in seen and not isinstance(child, type | ModuleType):
                seen[id(child)] = child
                pending.append(child)
