"""The GPUs' cache as rows, on the CPU."""

import numpy as np
import pytest
import torch

from stopline.deployments.engine.pytorch.cache.cuda import DeviceCache
from stopline.deployments.engine.pytorch.cache.rows import CacheRows
from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer, Scoring
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Capacity

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("is_latent", [False, True])
def test_torch_and_numpy_move_a_device_caches_blocks_alike(dtype, is_latent):
    layer = AttentionLayer(4, 2, 24, 16, Scoring(1.0, None, None), is_latent=is_latent)
    source, target = (DeviceCache([layer], Capacity(4), dtype, CPU) for _ in range(2))
    for tensor in source.pages[0].tensors:
        tensor.copy_(torch.randint(100, tensor.shape))

    def as_rows(cache, uses_numpy):
        return CacheRows("", [(0, 0, each) for each in cache.view_blocks(0)], CPU, uses_numpy=uses_numpy)

    rows = as_rows(source, False).read(0, [3, 1])
    assert np.array_equal(rows, as_rows(source, True).read(0, [3, 1]))
    assert rows.shape == (2, DeviceCache.block_bytes(layer, dtype))
    as_rows(target, False).write(0, [0, 2], rows)
    for given, written in zip(source.pages[0].tensors, target.pages[0].tensors, strict=True):
        given, written = given.split(BLOCK_SIZE), written.split(BLOCK_SIZE)
        assert written[0].equal(given[3]) and written[2].equal(given[1]) and not written[1].any()
