"""What the start-up check's short prompts cannot show: long contexts, small errors, and the sampler.

The kernels are compiled for the GPU and the model at hand, so they are tried here, against plain torch.
"""

import sys
from collections.abc import Sequence

import numpy as np
import torch

from stopline.deployments.engine.logits.draw import draw
from stopline.deployments.engine.logits.edits import Edits
from stopline.deployments.engine.pytorch.cache.cuda import DeviceCache
from stopline.deployments.engine.pytorch.cache.layout import SHORT_TOKENS, Shape
from stopline.deployments.engine.pytorch.cache.plain import TorchCache
from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cuda import sampling
from stopline.deployments.engine.pytorch.kernels.cuda.attention import MIN_SPLIT_TOKENS
from stopline.deployments.engine.pytorch.runtime.transfer import TransferBuffer
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity, Chunk
from stopline.deployments.messages import Sampling
from stopline.deployments.messages.errors import StartupError

# A prompt, a turn, a draft and a token. All but the first have their contexts split.
_LENGTHS = (MIN_SPLIT_TOKENS + 20, SHORT_TOKENS + 1, 3, 1)
# Of a token's output, by the cache's dtype: several times what rounding gives.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.03, torch.uint8: 0.15}


def check_attention(
    layers: Sequence[AttentionLayer], dtype: torch.dtype, cache_dtype: torch.dtype, device: torch.device
) -> None:
    generator = torch.Generator().manual_seed(0)
    capacity = Capacity(num_blocks=sum(_LENGTHS) // BLOCK_SIZE + 1)
    blocks = torch.randperm(capacity.num_blocks, generator=generator).tolist()
    kinds = {(*layer[:5], layer.sinks is None, layer.is_latent): layer for layer in layers}
    for layer in kinds.values():
        ours = DeviceCache([layer], capacity, cache_dtype, device)
        plain = TorchCache([layer], capacity, torch.float32, device)
        start = 0
        for length in _LENGTHS:
            query, key, value = (
                torch.randn(length, *sizes, generator=generator).to(device, dtype)
                for sizes in (
                    (layer.num_heads, layer.key_size),
                    (layer.num_kv_heads, layer.key_size),
                    (layer.num_kv_heads, layer.value_size),
                )
            )
            query *= layer.key_size**-0.5 / layer.scoring.scale
            ours.min_programs = sys.maxsize if start else 0
            chunks = [Chunk([0] * length, start, blocks, 0)]
            shape = Shape.of(chunks, ours.windows)
            tensors = TransferBuffer(device).upload(*ours.lay_out(chunks, shape, is_eager=True))
            found = ours.begin_step(shape, *tensors)(0, query, key, value).flatten(1)
            expected = plain.begin_step(chunks)(0, query.float(), key.float(), value.float()).flatten(1)
            error = float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-9)).max())
            if not error <= _TOLERANCES[cache_dtype]:
                raise StartupError(f"In the start-up check the attention kernel is off by {error:.1%}.")
            start += length


def check_sampling(vocab_size: int, device: torch.device) -> None:
    samplings = [
        Sampling(temperature=0),
        Sampling(temperature=1, seed=1),
        Sampling(temperature=2, top_k=40, top_p=0.9, min_p=0.01, seed=2),
    ]
    rows = range(len(samplings))
    edits = Edits(vocab_size)
    edits.penalize(np.arange(0, vocab_size, 2), 1.5)
    edits.shift([0], np.ones(1))
    edits.ban(np.arange(1, vocab_size, 3))
    edits.allow_only(np.flatnonzero(np.arange(vocab_size) % 5 < 4))
    expected = 3 * torch.randn(len(rows), vocab_size, generator=torch.Generator().manual_seed(0))
    logits, token_ids = (
        expected.to(device, copy=True),
        torch.zeros(len(rows), dtype=torch.int32, device=device),
    )

    to_edit, to_draw = TransferBuffer(device).upload(
        sampling.pack_edits({rows[-1]: edits}), sampling.pack_draws(rows, samplings, rows, vocab_size)
    )
    sampling.edit(logits, to_edit)
    sampling.draw(logits, to_draw, token_ids)
    edits.apply(expected[-1])
    if not logits.cpu().allclose(expected) or token_ids.tolist() != draw(expected, samplings, rows).tolist():
        raise StartupError("In the start-up check the sampling kernels and the CPU's sampler disagree.")
