"""Rank 0's work on one picture: the model's own processor, vision tower and rule for positions."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from PIL.Image import Image

from stopline.deployments.engine.pytorch.images.features import Form, flatten
from stopline.deployments.engine.scheduling.image_layout import EncodedImage
from stopline.deployments.messages import PromptImage
from stopline.deployments.messages.errors import RequestError, ServingError
from stopline.deployments.model.images.decoding import BadImage, decode
from stopline.deployments.model.images.processor import ImageTextProcessor


class ImageEncoder:
    def __init__(
        self, tower: Any, processor: ImageTextProcessor, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.processor = processor
        self.max_run: int | None = None  # set if a picture's tokens see each other, and so share a step
        self.max_length = sys.maxsize  # of a picture that the GPU has room for
        self._model = tower.base_model
        self._device = device
        self._dtype = dtype
        self._stream = None
        if device.type == "cuda":  # so that steps do not queue behind a picture
            torch.cuda.synchronize(device)  # the tower's weights were copied on theirs
            self._stream = torch.cuda.Stream(device)

    def __call__(self, image: PromptImage) -> EncodedImage:
        if image.length > self.max_length:
            raise RequestError(
                f"An image has {image.length} tokens, and the GPU has room to encode {self.max_length}: "
                "send a smaller one, or lower kv_cache_fraction.",
                "messages",
            )
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own
        try:
            _, encoded = self.encode(self.process(decode(image.data, image.length)))
            if encoded.length != image.length:  # shrinking took a side across one of the processor's steps
                _, encoded = self.encode(self.process(decode(image.data)))
        except BadImage as error:
            raise RequestError(f"An image {error}.", "messages") from None
        except torch.OutOfMemoryError:
            message = "The GPU has no room for an image: send a smaller one, or lower kv_cache_fraction."
            raise ServingError("internal", message) from None
        if encoded.length != image.length:
            raise ServingError("internal", "The preprocessor and the engine disagree on an image's tokens.")
        longest = max((end - start for start, end in encoded.runs), default=0)
        if self.max_run is not None and longest > self.max_run:
            raise RequestError(
                f"An image has {longest} tokens that must share a step, which is more than max_batch_tokens.",
                "messages",
            )
        return encoded

    def process(self, picture: Image) -> Mapping[str, Any]:
        """The text after the picture shows where positions go on."""
        return self.processor.run(f"{self.processor.placeholder} and", picture, return_tensors="pt")

    def encode(self, inputs: Mapping[str, Any]) -> tuple[Form, EncodedImage]:
        """`inputs` are the processor's, for one picture with text after it."""
        with torch.no_grad(), torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
            return self._encode(inputs)

    def _encode(self, inputs: Mapping[str, Any]) -> tuple[Form, EncodedImage]:
        places = (inputs["input_ids"][0] == self.processor.slot_id).nonzero()[:, 0]
        first, end = int(places[0]), int(places[-1]) + 1
        slots = (places - first).tolist()
        on_device = {name: self._move(value) for name, value in inputs.items()}
        on_device.pop("attention_mask", None)  # the text's
        output = _call(self._model.get_image_features, on_device, return_dict=True)
        form, rows = flatten(output, len(slots))
        positions, shift = [], 0
        if hasattr(self._model, "get_rope_index"):
            axes = _call(self._model.get_rope_index, inputs)[0][:, 0]
            positions, shift = (axes[:, first:end] - first).tolist(), int(axes[0, -1]) + 1 - axes.shape[1]
        features = rows.to("cpu", self._dtype).view(torch.uint8).numpy().tobytes()
        runs = find_runs(slots) if self.max_run is not None else []
        return form, EncodedImage(end - first, slots, features, runs, positions, shift)

    def _move(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._device, self._dtype if value.is_floating_point() else None)


def find_runs(slots: list[int]) -> list[tuple[int, int]]:
    """The ranges of consecutive places."""
    taken = set(slots)
    starts = [slot for slot in slots if slot - 1 not in taken]
    return list(zip(starts, (slot + 1 for slot in slots if slot + 1 not in taken), strict=True))


def _call(method: Callable[..., Any], inputs: Mapping[str, Any], **options: Any) -> Any:
    """With the inputs that it names, as transformers' `generate` does."""
    return method(
        **{name: inputs[name] for name in inspect.signature(method).parameters if name in inputs}, **options
    )
