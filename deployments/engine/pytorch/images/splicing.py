"""The arguments with which a model's own forward puts a step's features in its image tokens' places."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stopline.deployments.engine.pytorch.images.features import Form
from stopline.deployments.engine.pytorch.network.network import Network
from stopline.deployments.engine.scheduling.batch import Chunk


class Splicer:
    def __init__(self, network: Network, form: Form, slot_id: int) -> None:
        self._network = network
        self._form = form
        self._slot_id = slot_id

    def arguments(self, chunks: Sequence[Chunk], token_ids: Tensor, positions: Tensor) -> dict[str, Any]:
        """Every rank calls this. `positions` have each chunk's `shift`, but nothing from within it."""
        slots: list[int] = []
        features = bytearray()
        axes: Tensor | None = None
        row = 0
        for chunk in chunks:
            for image in chunk.image_rows:
                slots += (row + slot for slot in image.slots)
                features += image.features
                if image.positions:
                    axes = positions.repeat(len(image.positions), 1) if axes is None else axes
                    axes[:, row + image.start : row + image.end] = axes.new_tensor(image.positions)
                    axes[:, row + image.end : row + len(chunk.token_ids)] += image.shift
            row += len(chunk.token_ids)
        arguments: dict[str, Any] = {} if axes is None else {"position_ids": axes[:, None]}
        if slots:
            arguments |= self.as_argument(self._add_strays(self.read(features, len(slots)), slots, token_ids))
        return arguments

    def read(self, features: bytearray, num_rows: int) -> Tensor:
        return (
            torch.frombuffer(features, dtype=self._network.dtype).view(num_rows, -1).to(self._network.device)
        )

    def as_argument(self, rows: Tensor) -> dict[str, Any]:
        return {"mm_encoder_outputs": {"image": self._form.rebuild(rows)}}

    def _add_strays(self, rows: Tensor, slots: list[int], token_ids: Tensor) -> Tensor:
        """The model wants a row for each image token, also for one that it drew or that a raw prompt holds.

        Those get their own embedding, as they do in a step without pictures.
        """
        is_slot = token_ids == self._slot_id
        if int(is_slot.sum()) == len(slots):
            return rows
        embeddings = self._network.module.get_input_embeddings()(token_ids[None])[0]
        every = torch.nn.functional.pad(embeddings, (0, rows.shape[1] - embeddings.shape[1])).to(rows.dtype)
        every[slots] = rows
        return every[is_slot]
