"""Pairs an adapter's tensors into low-rank updates, without reading their values."""

import math
import re
from collections import defaultdict
from typing import Annotated, Any, NamedTuple

import msgspec

from stopline.deployments.engine.lora.config import Matcher, parse_config
from stopline.deployments.engine.lora.files import WEIGHTS, AdapterError, Files
from stopline.deployments.messages.errors import one_line

_MAX_HEADER_BYTES = 16 * 2**20
_MAX_NAME_LENGTH = 500
_FLOAT_BYTES = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_WRAPPER = "base_model.model."
# Some trainers leave in PEFT's own name for the adapter, as in `lora_A.default.weight`.
_HALF = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.(?!bias$|weight$)\w+)?(?:\.weight)?")
_PREFIXES = re.compile(r"^((model|language_model|transformer)\.)+")

_Size = Annotated[int, msgspec.Meta(ge=0)]


class TensorEntry(msgspec.Struct):
    """A tensor's entry in a safetensors file."""

    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]  # once read, from the start of the file


class Pair(NamedTuple):
    """Adds `scale * up @ down` to a module's weight. An embedding's inputs are its token ids."""

    down: TensorEntry  # [rank, inputs]
    up: TensorEntry  # [outputs, rank]
    scale: float
    is_embedding: bool


class AdapterLayout(NamedTuple):
    pairs: dict[str, Pair]  # by the module's path
    copies: dict[str, TensorEntry]  # PEFT saves the base's embedding and head beside updates to them


def strip_prefixes(path: str) -> str:
    """A path as the bare decoder has it. What comes before differs by class and by release."""
    return _PREFIXES.sub("", path)


def read_layout(files: Files) -> AdapterLayout:
    matcher = Matcher(parse_config(files.config))
    layout = AdapterLayout({}, {})
    halves: defaultdict[tuple[str, bool], dict[str, TensorEntry]] = defaultdict(dict)
    for name, stored in _list_tensors(files).items():
        name = name.removeprefix(_WRAPPER)
        if half := _HALF.fullmatch(name):
            if halves[half[1], bool(half[2])].setdefault(half[3], stored) is not stored:
                raise AdapterError(f"it has two of lora_{half[3]} for {half[1]}")
        elif "lora_" in name:
            raise AdapterError(f"its tensor {name} is not supported")
        else:
            layout.copies[name.replace(".base_layer.", ".")] = stored
    for (path, is_embedding), found in halves.items():
        if not matcher.is_target(path):
            continue
        if len(found) < 2:
            raise AdapterError(f"it has only lora_{next(iter(found))} for {path}")
        down, up, rank = found["A"], found["B"], matcher.rank(path)
        if not (len(down.shape) == len(up.shape) == 2 and down.shape[0] == up.shape[1] == rank > 0):
            shapes = f"{list(down.shape)} and {list(up.shape)}"
            raise AdapterError(f"its tensors for {path} have shapes {shapes}, but its rank there is {rank}")
        layout.pairs[path] = Pair(down, up, matcher.scale(path, rank), is_embedding)
    if not layout.pairs:
        raise AdapterError("it has no lora_A and lora_B for any of its target_modules")
    return layout


def _list_tensors(files: Files) -> dict[str, TensorEntry]:
    """safetensors' own reader wants a file or copies every tensor, and either way would need torch."""
    content = files.weights.data
    start = 8 + int.from_bytes(content[:8], "little")
    try:
        if start > min(len(content), _MAX_HEADER_BYTES):
            raise ValueError("its header is too long")
        header = msgspec.json.decode(content[8:start], type=dict[str, Any])
        header.pop("__metadata__", None)
        tensors = msgspec.convert(header, dict[str, TensorEntry])
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise AdapterError(f"its {WEIGHTS} is not a safetensors file: {one_line(error)}") from None
    filled = start
    for name, stored in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        if stored.dtype not in _FLOAT_BYTES or len(name) > _MAX_NAME_LENGTH or 0 in stored.shape:
            raise AdapterError(f"its tensor {name:.200} ({stored.dtype:.16}) is not supported")
        first, end = stored.data_offsets = (start + stored.data_offsets[0], start + stored.data_offsets[1])
        size = math.prod(stored.shape) * _FLOAT_BYTES[stored.dtype]
        if first != filled or end != first + size or end > len(content):
            raise AdapterError(f"its {WEIGHTS} is cut short or damaged, at {name}")
        filled = end
    return tensors
