"""Decodes large JSON in pieces. The decoder holds the interpreter's lock, and so stops every stream."""

import re
from typing import Any

import msgspec
import numpy as np

PIECE_BYTES = 2**16
FEW_VALUES = 2**13  # which decode at once however long they are, as a picture does

DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], dtype=np.int8)

_COLON = 255  # deeper than `max_nesting` can be
_OPENING = re.compile(rb"\s*([\[{])\s*")


def decode(data: bytes) -> Any:
    """Raises as msgspec does, and `OverflowError` for an integer that cannot cross to another process."""
    if len(data) <= PIECE_BYTES or sum(map(data.count, (b",", b"[", b"{"))) <= FEW_VALUES:
        return _decode_piece(data)
    msgspec.json.decode(data, type=msgspec.Raw)  # checks the syntax, and builds nothing
    return _decode_span(data, _mark_separators(data), 0, len(data), depth=1)


def _mark_separators(data: bytes) -> bytes:
    """A byte for each of `data`'s: a comma's depth, `_COLON`, or 0 for any other and within strings."""
    codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), dtype=np.uint8)
    codes = codes * ~np.logical_xor.accumulate(codes == ord('"'))
    marks = DEPTH_STEPS[codes].cumsum(dtype=np.int8).view(np.uint8) * (codes == ord(","))
    marks[codes == ord(":")] = _COLON
    return marks.tobytes()


def _decode_span(data: bytes, marks: bytes, start: int, end: int, depth: int) -> Any:
    """The value in `data[start:end]`. If it is an array or an object, its own commas are at `depth`."""
    if end - start <= PIECE_BYTES or not (opening := _OPENING.match(data, start)):
        return _decode_piece(data[start:end])
    brackets = b"[]" if opening[1] == b"[" else b"{}"
    start, end = opening.end(), data.rindex(brackets[1:], start, end)
    items: list[Any] = []
    while start < end:
        stop = marks.rfind(depth, start, min(end, start + PIECE_BYTES))
        if stop >= 0:
            piece = _decode_piece(brackets[:1] + data[start:stop] + brackets[1:])
            items += piece if brackets == b"[]" else piece.items()
        else:  # the last item, or one that is larger than a piece
            stop = comma if (comma := marks.find(depth, start, end)) >= 0 else end
            if brackets == b"[]":
                items.append(_decode_span(data, marks, start, stop, depth + 1))
            else:
                colon = marks.index(_COLON, start)
                value = _decode_span(data, marks, colon + 1, stop, depth + 1)
                items.append((_decode_piece(data[start:colon]), value))
        start = stop + 1
    return items if brackets == b"[]" else dict(items)


def _decode_piece(data: bytes) -> Any:
    value = msgspec.json.decode(data)
    if not isinstance(value, str):
        msgspec.msgpack.encode(value)
    return value
