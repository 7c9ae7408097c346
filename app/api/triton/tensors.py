"""Tensors, and the binary form that HTTP and gRPC share."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stopline.deployments.messages.errors import RequestError

MAX_RANK = 8
_SLICE = 2**16
_LENGTH = struct.Struct("<I")  # comes before each BYTES element
_NUMERIC_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
DATATYPES = (*_NUMERIC_TYPES, "BYTES")


class Tensor(NamedTuple):
    datatype: str
    shape: tuple[int, ...]
    values: list[Any]  # row-major; a BYTES element is text, or a JSON value that the wire spells out

    @property
    def plain(self) -> Any:
        """As flat JSON has it: one element stands alone."""
        return self.values[0] if len(self.values) == 1 else self.values


def holds(values: list[Any], kind: type) -> bool:
    """Looks at a slice at a time, since the event loop can take its turn only between them."""
    return any(kind in map(type, values[at : at + _SLICE]) for at in range(0, len(values), _SLICE))


def flatten(value: Any) -> list[Any]:
    """The elements of a JSON value, in row-major order."""
    if not isinstance(value, list):
        return [value]
    if not holds(value, list):
        return value
    return [element for item in value for element in flatten(item)]


def padded(datatype: str, shape: tuple[int, ...], rows: Sequence[Sequence[Any]], filler: Any) -> Tensor:
    """A tensor of `shape` and one more axis, along which `rows` are filled up to the longest."""
    width = max(map(len, rows), default=0)
    values: list[Any] = []
    for row in rows:
        values += row
        values += [filler] * (width - len(row))
    return Tensor(datatype, (*shape, width), values)


def count_elements(name: str, datatype: str, shape: Sequence[int], max_elements: int) -> int:
    """Checks a tensor's datatype and shape, so that nothing is allocated for one that is too large."""
    if datatype not in DATATYPES:
        raise RequestError(f"input {name!r} has datatype {datatype[:40]!r}; use one of {DATATYPES}", name)
    if len(shape) > MAX_RANK or any(size < 0 for size in shape):
        raise RequestError(f"the shape of input {name!r} needs at most {MAX_RANK} sizes, none negative", name)
    count = 1
    for size in shape:
        count *= max(size, 1)  # an empty axis must not hide the size of the others
    if count > max_elements:
        raise RequestError(
            f"input {name!r} has shape {list(shape)}; max_tensor_elements is {max_elements}", name
        )
    return 0 if 0 in shape else count


def from_values(
    name: str, datatype: str, shape: Sequence[int], values: list[Any], max_elements: int
) -> Tensor:
    count = count_elements(name, datatype, shape, max_elements)
    if len(values) != count:
        raise RequestError(f"input {name!r} has {len(values)} elements, but shape {list(shape)}", name)
    return Tensor(datatype, tuple(shape), values)


def from_binary(
    name: str, datatype: str, shape: Sequence[int], data: bytes | memoryview, max_elements: int
) -> Tensor:
    count = count_elements(name, datatype, shape, max_elements)
    if datatype == "BYTES":
        return Tensor(datatype, tuple(shape), _split_texts(name, data, count))
    dtype = _NUMERIC_TYPES[datatype]
    if len(data) != count * dtype.itemsize:
        raise RequestError(
            f"input {name!r} has {len(data)} bytes, but {datatype} {list(shape)} takes "
            f"{count * dtype.itemsize}",
            name,
        )
    array, values = np.frombuffer(data, dtype), []
    for at in range(0, count, _SLICE):
        values += array[at : at + _SLICE].tolist()
    return Tensor(datatype, tuple(shape), values)


def decode_text(name: str, data: bytes | memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise RequestError(f"input {name!r} is not valid UTF-8", name) from None


def _split_texts(name: str, data: bytes | memoryview, count: int) -> list[str]:
    texts: list[str] = []
    end = 0
    while len(texts) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        texts.append(decode_text(name, data[start:end]))
    if len(texts) != count or end != len(data):
        raise RequestError(f"the {len(data)} bytes of input {name!r} are not {count} BYTES elements", name)
    return texts


def spell_out(tensor: Tensor) -> list[Any]:
    """The values as a typed wire carries them: in a BYTES tensor null is empty, and the rest is JSON."""
    if tensor.datatype != "BYTES":
        return tensor.values
    return [
        value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()
        for value in tensor.values
    ]


def to_binary(tensor: Tensor) -> bytes:
    if tensor.datatype != "BYTES":
        return np.array(tensor.values, _NUMERIC_TYPES[tensor.datatype]).tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, spell_out(tensor)))
