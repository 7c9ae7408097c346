"""Decodes large JSON in pieces. The decoder holds the interpreter's lock, and so stops every stream."""

from typing import Any

import msgspec

PIECE_BYTES = 2**16
_MAX_LEVELS = 4  # each scans its text again; a Triton tensor's data is at the fourth
_MAX_ITEMS = 2**18  # of an array whose items are decoded one by one

_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


def decode(data: bytes | msgspec.Raw, level: int = 0) -> Any:
    """Raises as msgspec does, and `OverflowError` for an integer that cannot cross to another process."""
    if len(data) > PIECE_BYTES and level < _MAX_LEVELS:
        text = bytes(data)
        if text.lstrip().startswith(b"{"):
            return {name: decode(value, level + 1) for name, value in _split_object(text).items()}
        if level and text.startswith(b"["):  # whose syntax the split of its parent has checked
            if all(text.find(mark, 1) < 0 for mark in b'"[{'):
                return _decode_numbers(text)
            if text.count(b",") <= _MAX_ITEMS:
                return [decode(item, level + 1) for item in _split_array(text)]
    return _decode_piece(data)


def _decode_numbers(array: bytes) -> list[Any]:
    values, start = [], 1
    while (end := array.find(b",", start + PIECE_BYTES)) > 0:
        values += _decode_piece(b"[%b]" % array[start:end])
        start = end + 1
    values += _decode_piece(b"[" + array[start:])
    return values


def _decode_piece(data: bytes | msgspec.Raw) -> Any:
    value = msgspec.json.decode(data)
    if not isinstance(value, str):
        msgspec.msgpack.encode(value)
    return value
