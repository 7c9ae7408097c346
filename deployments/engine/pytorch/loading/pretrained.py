"""Has transformers build the model and load its weights, which stay views of their files where they can."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from stopline.deployments.engine.pytorch.network.checkpoint import LazyTensor
from stopline.deployments.messages.errors import StartupError, one_line
from stopline.deployments.model.transformers_compat import as_state_dict

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 3


@contextmanager
def blaming(problem: str) -> Iterator[None]:
    """A model's own code may break in any way on a bad value, or on being run as we run it."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{problem}: {type(error).__name__}: {one_line(error)}") from error


@contextmanager
def advising(setting: str | None) -> Iterator[None]:
    """Adds to a `StartupError` the setting that may avoid it."""
    try:
        yield
    except StartupError as error:
        if setting is None:
            raise
        raise StartupError(f"{str(error).removesuffix('.')}. Try {setting}.") from error


def build_skeleton(folder: Path, with_tower: bool = False) -> Any:
    """The model without weights."""
    with blaming(f"transformers cannot build the model in {folder}"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for each in (config, config.get_text_config()):  # or transformers would install its own layers
            vars(each).pop("quantization_config", None)
        model_class = _find_class(config, with_tower)
        if model_class.config_class is type(config.get_text_config()):
            config = config.get_text_config()
        with torch.device("meta"):
            return model_class(config)


def load_module(skeleton: Any, tensors: Mapping[str, LazyTensor], dtype: torch.dtype) -> Any:
    """The same model with its weights. `dtype` is that of the arithmetic."""
    # Its threads would map every tensor at once, and a large mixture has more than a process may map.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    with blaming("transformers cannot load the model's weights"), _quietly():
        module, report = type(skeleton).from_pretrained(
            None,
            config=copy.deepcopy(skeleton.config),
            state_dict=as_state_dict(tensors),
            dtype=dtype,
            attn_implementation="eager",
            use_kernels=False,  # they come from the hub
            ignore_mismatched_sizes=True,  # so that we get the report
            output_loading_info=True,
        )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise StartupError(
            f"The tensor {name} has shape {list(found)}, but config.json implies {list(expected)}."
        )
    if missing := report["missing_keys"]:
        raise StartupError(
            f"The checkpoint has no tensor {_show(missing)}: it is incomplete, or not a language model's."
        )
    if unused := report["unexpected_keys"]:
        logger.warning("The model has no use for the checkpoint's %s.", _show(unused))
    return module.requires_grad_(False)


def _find_class(config: Any, with_tower: bool) -> Any:
    kinds = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    if not config.is_encoder_decoder:
        for classes in reversed(kinds) if with_tower else kinds:
            if type(config) in classes:
                return classes[type(config)]
    raise StartupError(f"The PyTorch engine serves causal decoders only, and {config.model_type} is not one.")


@contextmanager
def _quietly() -> Iterator[None]:
    """Without transformers' progress bar, and its table of what we report in one line."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _show(names: set[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more
