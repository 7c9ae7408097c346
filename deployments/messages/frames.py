"""Messages on a stream socket: each is its length, then its bytes."""

import struct
from collections.abc import Iterator

_LENGTH = struct.Struct("<I")


def make_frame(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


def take_frames(buffer: bytearray) -> Iterator[bytearray]:
    """Removes each whole frame from the front of `buffer`, and yields its payload."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        payload = buffer[_LENGTH.size : end]
        del buffer[:end]
        yield payload
