"""Latent attention without expanding the latent, so that the cache holds one small head for all.

A head's key and value are linear in the latent. So the key's matrix can act on the query instead, and the
value's on the output.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import Attend, AttentionLayer

_TOLERANCE = 0.05  # of the norm: more than rounding, and far less than a norm or an activation would add


class Latent(NamedTuple):
    layer: AttentionLayer
    to_latent: Tensor  # [heads, the key's size without its rotary part, rank]
    to_value: Tensor  # [heads, rank, value size]

    def attend(self, attend: Attend, index: int, query: Tensor, latent: Tensor, rotary: Tensor) -> Tensor:
        size = self.to_latent.shape[1]
        absorbed = (query[..., :size].transpose(0, 1) @ self.to_latent).transpose(0, 1)
        query, key = torch.cat((absorbed, query[..., size:]), dim=-1), torch.cat((latent, rotary), dim=-1)
        return (attend(index, query, key, latent).transpose(0, 1) @ self.to_value).transpose(0, 1)


def find_latent(module: Any, layer: AttentionLayer, cached: tuple[Tensor, Tensor] | None) -> Latent | None:
    """For a module that caches a latent and a rotary key, and whose `expand_kv` proves to be linear."""
    if cached is None or not hasattr(module, "expand_kv") or cached[0].shape[1] != 1:
        return None
    latent, rotary = cached
    rank, rotary_size = latent.shape[-1], rotary.shape[-1]
    basis = torch.eye(rank, dtype=latent.dtype, device=latent.device)[None, None]
    keys, values = (each[0] for each in module.expand_kv(basis, basis.new_zeros(1, 1, rank, rotary_size)))
    keys = keys[..., : layer.key_size - rotary_size]

    noise = torch.randn(1, 1, 4, rank + rotary_size, generator=torch.Generator().manual_seed(0)).to(latent)
    latent, rotary = noise.split([rank, rotary_size], dim=-1)
    expected = torch.cat(module.expand_kv(latent.contiguous(), rotary), dim=-1)[0]
    found = torch.cat((latent[0] @ keys, rotary[0].expand(len(keys), -1, -1), latent[0] @ values), dim=-1)
    if found.shape != expected.shape or (found - expected).norm() > _TOLERANCE * expected.norm():
        return None
    layer = layer._replace(num_kv_heads=1, key_size=rank + rotary_size, value_size=rank, is_latent=True)
    return Latent(layer, keys.mT.contiguous(), values.contiguous())
