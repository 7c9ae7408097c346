"""What passes between two groups' ranks.

They know each other as the channel's two ends do, by a certificate and a secret. The sockets block, since
most ranks have no event loop, and a sender must wait for a slow receiver.
"""

import socket
from typing import TypeVar

import msgspec
from msgspec import Struct

from stopline.deployments.channel import Address
from stopline.deployments.engine.transfer.rows import ByteRange, Layout, Rows

_LENGTH_BYTES = 4
_MAX_MESSAGE_BYTES = 2**22

Message = TypeVar("Message")


class Lender(Struct, frozen=True):
    """The terms of a `Loan`."""

    kind: str  # of its `BlockMemory`
    ranks: list[tuple[Address, Layout]]


class Ask(Struct, frozen=True, array_like=True):
    """The answer is the places in `hashes` of the blocks that were found, then those ranges of them."""

    pool: int
    hashes: list[bytes]
    ranges: list[ByteRange]
    goal: bytes  # the prefix's last hash. While the lender is computing it, missing blocks are waited for.
    wait_s: float


def send(connection: socket.socket, message: object) -> None:
    payload = msgspec.msgpack.encode(message)
    connection.sendall(len(payload).to_bytes(_LENGTH_BYTES, "little") + payload)


def receive(connection: socket.socket, kind: type[Message]) -> Message:
    """Raises `OSError` or `msgspec.DecodeError`."""
    length = int.from_bytes(receive_bytes(connection, _LENGTH_BYTES), "little")
    if length > _MAX_MESSAGE_BYTES:
        raise ConnectionError(f"a message of {length} bytes is too long")
    return msgspec.msgpack.decode(receive_bytes(connection, length), type=kind)


def receive_bytes(connection: socket.socket, count: int) -> bytearray:
    receive_into(connection, memoryview(data := bytearray(count)))
    return data


def receive_into(connection: socket.socket, room: memoryview) -> None:
    while room:
        if not (count := connection.recv_into(room)):
            raise ConnectionError("the other side has gone")
        room = room[count:]


def as_bytes(rows: Rows) -> memoryview:
    return rows.reshape(-1).data
