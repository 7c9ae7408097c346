"""All that the backend asks of a model."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor

from stopline.deployments.engine.logits.draw import Draw, draw_list
from stopline.deployments.engine.pytorch.images.store import Encode
from stopline.deployments.engine.pytorch.lora.store import AdapterStore
from stopline.deployments.engine.pytorch.runtime.ranks import Ranks
from stopline.deployments.engine.scheduling.batch import Capacity, Chunk
from stopline.deployments.engine.scheduling.work import Drafter
from stopline.deployments.engine.transfer.rows import BlockMemory, ImmovableError

if TYPE_CHECKING:
    from stopline.deployments.engine.pytorch.sampling.device import DeviceSampler  # brings in Triton


class Model(ABC):
    """A model split over the ranks. Each rank has one, and a `Runner` gives them all the same steps."""

    vocab_size: int
    capacity: Capacity
    weight_bytes = 0  # on this rank
    block_bytes = 0  # on this rank, in all layers
    ranks = Ranks()
    draw: Draw = staticmethod(draw_list)
    sampler: "DeviceSampler | None" = None  # if it has one, a chunk may end in one of its placeholders
    drafter: Drafter | None = None  # on rank 0
    encode_image: Encode | None = None  # likewise
    adapters: AdapterStore | None = None

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def forward(self, chunks: list[Chunk]) -> Tensor:
        """Runs one step. On rank 0, returns float32 logits, `[sum of num_logits, vocab_size]`.

        Each layer stores all chunks' keys and values before it attends, so a chunk may read blocks that
        another chunk of the same step fills. The caller may overwrite the logits until its next call.
        """

    def view_cache(self) -> BlockMemory:
        """Raises `ImmovableError`, on every rank or on none."""
        raise ImmovableError("its cache is of an unknown kind")

    def close(self) -> None:  # noqa: B027 (most have nothing to do)
        """Ends the steps."""
