"""An image-text model's own processor. The preprocessor asks it for tokens, and rank 0 for pixels."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from stopline.deployments.messages.config import ModelConfig
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.files.locating import locate, read_json
from stopline.deployments.model.images.decoding import BadImage, Size
from stopline.deployments.model.tokenizer.loading import load_tokenizer
from stopline.deployments.model.transformers_compat import has_transformers_5, transformers_version


class ImageTextProcessor:
    def __init__(self, config: ModelConfig) -> None:
        """Raises `StartupError`."""
        if not has_transformers_5():
            raise StartupError(f"that needs transformers 5, not {transformers_version()}")
        import transformers

        folder = locate(config, weights=False)
        try:
            architecture = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            name = _read_class_name(folder)
            by_architecture: Any = transformers.PROCESSOR_MAPPING
            kind = getattr(transformers, name) if name else by_architecture[type(architecture)]
            self._processor = _without_video(kind).from_pretrained(
                folder,
                tokenizer=load_tokenizer(config),  # one of its own, since processors add tokens to it
                image_processor=_load_image_processor(folder, config.image_processor_args),
                **{part: _Absent() for part in kind.get_attributes() if "video" in part},
            )
            self.slot_id = int(architecture.image_token_id)  # whose embedding a picture's features replace
            self.placeholder = str(self._processor.image_token)  # what a template writes for a picture
            tokenizer = self._processor.tokenizer
            self.slot: str = tokenizer.convert_ids_to_tokens(self.slot_id)
            names = {self.slot, self.placeholder, *map(str, self._processor.all_special_multimodal_tokens)}
        except Exception as error:
            raise StartupError(f"its processor cannot be used: {one_line(error)}") from None
        added = tokenizer.get_added_vocab()
        # Tokens that stand for media, with their ids.
        self.reserved = {name: added[name] for name in sorted(names) if name in added}
        if self.slot not in self.reserved or self.placeholder not in self.reserved:
            raise StartupError(f"its tokenizer lacks the image token {self.placeholder}")

    def expand(self, picture: Image) -> str:
        """The text that takes the placeholder's place. Raises `BadImage`."""
        unscaled = {"do_rescale": False, "do_normalize": False}
        outputs = self.run(self.placeholder, picture, return_text_replacement_offsets=True, **unscaled)
        if replacements := outputs.get("text_replacement_offsets"):
            return replacements[0][0]["replacement"]
        raise BadImage("cannot be shown: the model's processor does not tell which tokens stand for it")

    @property
    def counts_patches(self) -> bool:
        return hasattr(self._processor.image_processor, "get_number_of_image_patches")

    def expand_size(self, size: Size) -> str:
        """The same from a count of patches, which is not right for every processor. Raises `BadImage`."""
        try:
            count = self._processor.image_processor.get_number_of_image_patches(size[1], size[0], {})
            # Under the names by which processors read it from their image processor's outputs.
            if isinstance(count, tuple):
                outputs: dict[str, Any] = {"rows": [[count[1]]], "cols": [[count[2]]]}
            else:
                outputs = {"num_patches": [count], "image_grid_thw": np.array([[1, 1, count]])}
            return self._processor.replace_image_token(outputs, 0)
        except Exception as error:
            raise BadImage(f"is refused by the model's processor: {one_line(error)}") from None

    def run(self, text: str, picture: Image, **options: Any) -> Any:
        """The model's inputs for a text with one placeholder. Raises `BadImage`."""
        try:
            return self._processor(text=[text], images=[picture], add_special_tokens=False, **options)
        except Exception as error:
            raise BadImage(f"is refused by the model's processor: {one_line(error)}") from None

    @property
    def untiled(self) -> dict[str, bool]:
        """Options under which a picture is cheap to encode."""
        switches = ("do_image_splitting", "crop_to_patches")
        return {name: False for name in switches if getattr(self._processor.image_processor, name, None)}


def _load_image_processor(folder: Path, options: dict[str, Any]) -> Any:
    """On Pillow, which every node has, so that all give a picture the same pixels."""
    from transformers import AutoImageProcessor

    loaded = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False, **options)
    if unknown := options.keys() - loaded.valid_kwargs.__annotations__.keys():
        raise ValueError(f"it has no option {min(unknown)!r}, which image_processor_args sets")
    return loaded


def _read_class_name(folder: Path) -> str | None:
    files = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")
    return next(filter(None, (read_json(folder / name).get("processor_class") for name in files)), None)


class _Absent:
    """Stands for a video processor, which would need torchvision."""


def _without_video(kind: Any) -> Any:
    def check(self: Any, name: str, part: Any) -> Any:
        return None if isinstance(part, _Absent) else kind.check_argument_for_proper_class(self, name, part)

    # Loading logs the processor, whose own `repr` needs every part to be real.
    members = {"check_argument_for_proper_class": check, "__repr__": object.__repr__}
    return type(kind.__name__, (kind,), members)
