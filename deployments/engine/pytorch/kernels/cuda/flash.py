"""torch's own paged attention, for the layers whose block table it takes.

The FlashAttention 2 inside torch wants blocks of 256 tokens, and refuses ours. FlashAttention 3, which torch
calls on Hopper if it is installed, takes any size. torch gives neither a soft cap, sinks or our 8-bit scales.
"""

import importlib.util
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.kernels.attention import AttentionLayer
from stopline.deployments.engine.pytorch.kernels.cuda.pages import Pages
from stopline.deployments.engine.pytorch.runtime.torch_compat import find_paged_attention
from stopline.deployments.engine.scheduling.batch import BLOCK_SIZE, Chunk
from stopline.deployments.messages.errors import one_line

logger = logging.getLogger(__name__)


def find_kernel(device: torch.device) -> Callable[..., Tensor] | None:
    if device.type != "cuda" or (kernel := find_paged_attention()) is None:
        return None
    if torch.cuda.get_device_capability(device)[0] == 9 and importlib.util.find_spec("flash_attn_interface"):
        try:
            torch.nn.attention.activate_flash_attention_impl("FA3")
        except (RuntimeError, ImportError) as error:
            logger.warning("FlashAttention 3 is installed but does not load: %s", one_line(error))
    return kernel


def lay_out_flash(chunks: Sequence[Chunk]) -> list[np.ndarray]:
    """Where each chunk's queries begin, how many keys it has, and a table with a row for each chunk."""
    lengths = [len(chunk.token_ids) for chunk in chunks]
    table = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    for row, chunk in zip(table, chunks, strict=True):
        row[: len(chunk.blocks)] = chunk.blocks
    ends = [chunk.start + length for chunk, length in zip(chunks, lengths, strict=True)]
    return [np.cumsum([0, *lengths], dtype=np.int32), np.array(ends, np.int32), table]


class Flash:
    def __init__(self, layers: Sequence[AttentionLayer], dtype: torch.dtype, device: torch.device) -> None:
        """Asks the kernel itself which layers it takes. `dtype` is the cache's."""
        self.layers: set[int] = set()
        self._kernel = find_kernel(device) if dtype in (torch.float16, torch.bfloat16) else None
        answers: dict[tuple[int, ...], bool] = {}
        for index, layer in enumerate(layers if self._kernel else ()):
            if layer.window or layer.scoring.softcap or layer.sinks is not None or layer.is_latent:
                continue
            if (sizes := layer[:4]) not in answers:
                answers[sizes] = self._takes(layer, dtype, device)
            if answers[sizes]:
                self.layers.add(index)

    def attend(self, layer: AttentionLayer, pages: Pages, query: Tensor, *laid_out: Tensor) -> Tensor:
        assert self._kernel is not None
        query_starts, num_keys, table = laid_out
        keys, values = (each.unflatten(0, (-1, BLOCK_SIZE)) for each in (pages.keys, pages.values))
        return self._kernel(
            query,
            keys,
            values,
            query_starts,
            None,
            len(query),
            table.shape[1] * BLOCK_SIZE,
            scale=layer.scoring.scale,
            window_size=(-1, 0),  # causal, with the last query at the last key
            enable_gqa=True,
            seqused_k=num_keys,
            block_table=table,
        )

    def _takes(self, layer: AttentionLayer, dtype: torch.dtype, device: torch.device) -> bool:
        pages = Pages.allocate(layer, 2, dtype, device)
        arrays = lay_out_flash([Chunk([0, 0], BLOCK_SIZE, [1, 0], 0)])
        query = pages.keys.new_zeros(2, layer.num_heads, layer.key_size)
        try:
            self.attend(layer, pages, query, *(torch.from_numpy(each).to(device) for each in arrays))
        except RuntimeError as error:
            logger.debug("torch's paged attention does not take this cache: %s", one_line(error))
            return False
        return True
