"""What only some versions of torch have, and the private names that the engine cannot do without."""

import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def find_paged_attention() -> Callable[..., Tensor] | None:
    """`varlen_attn`, if it takes a block table."""
    if importlib.util.find_spec("torch.nn.attention.varlen") is None:
        return None
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn if "block_table" in inspect.signature(varlen_attn).parameters else None  # type: ignore[return-value]


class WrapperTensor(Tensor):
    """Has no storage, and every operator on it goes to `__torch_dispatch__`. torch's own are made so."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def is_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable
