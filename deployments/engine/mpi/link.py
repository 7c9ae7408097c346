"""The connection between an engine replica and its rank 0: length-prefixed msgpack on a Unix socket.

Each side learns of the other's death from the socket closing.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import msgspec

from stopline.deployments.messages import Abort, Fatal, Ready, Step, Submit
from stopline.deployments.messages.control import Arrange, Arranged
from stopline.deployments.messages.frames import make_frame, take_frames

Command = Submit | Abort | Arrange
Report = Ready | Fatal | Step | Arranged


def pack(message: Command | Report) -> bytes:
    return make_frame(msgspec.msgpack.encode(message))


class Link(asyncio.Protocol):
    def __init__(
        self, incoming: Any, on_message: Callable[[Any], None], on_close: Callable[[], None]
    ) -> None:
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._on_message = on_message
        self._on_close = on_close
        self._buffer = bytearray()
        self._has_read = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        for frame in take_frames(self._buffer):
            self._has_read.set()
            self._on_message(self._decode(frame))

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    async def finish_message(self) -> None:
        """Waits for the rest of a message that has begun. A busy loop would read just one buffer a pass."""
        if self._buffer:
            self._has_read.clear()
            await self._has_read.wait()

    def send(self, *messages: Command | Report) -> None:
        if not self._transport.is_closing():
            self._transport.write(b"".join(map(pack, messages)))

    def close(self) -> None:
        self._transport.close()
