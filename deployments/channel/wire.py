"""What the two ends of a connection share: frames of items, and a heartbeat."""

import asyncio
import enum
from typing import cast

import msgspec

from stopline.deployments.messages.frames import make_frame, take_frames

HEARTBEAT_S = 2.5
MAX_MISSED_HEARTBEATS = 6  # a peer that is silent for this long has hung, or its node is lost


class Kind(enum.IntEnum):
    # From the caller.
    OPEN = 0
    FEEDBACK = 1
    CANCEL = 2
    # From the server.
    ROW = 3
    RESULT = 4
    FAILURE = 5
    LEAVING = 6  # open no more calls, and close the connection once the open ones have ended


# Its kind, the call's number, and a payload that is encoded by itself, so that a bad one fails only its call.
Item = tuple[Kind, int, bytes]

_encode_frame = msgspec.msgpack.Encoder().encode
_decode_frame = msgspec.msgpack.Decoder(list[Item]).decode


class Connection(asyncio.Protocol):
    """Never blocks and never drops an item. A call's own limits bound what can pile up."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._incoming = bytearray()
        self._outgoing: list[Item] = []
        self._num_missed = 0

    def item_received(self, kind: Kind, number: int, payload: bytes) -> None:
        raise NotImplementedError

    def send(self, kind: Kind, number: int = 0, payload: bytes = b"") -> None:
        if not self._outgoing:
            self._loop.call_soon(self._flush)
        self._outgoing.append((kind, number, payload))

    def close(self) -> None:
        """After what has been sent."""
        self._flush()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._heartbeat = self._loop.call_later(HEARTBEAT_S, self._beat)

    def connection_lost(self, exc: Exception | None) -> None:
        self._heartbeat.cancel()

    def data_received(self, data: bytes) -> None:
        self._num_missed = 0
        self._incoming += data
        for frame in take_frames(self._incoming):
            for item in _decode_frame(frame):
                self.item_received(*item)

    def _flush(self) -> None:
        items, self._outgoing = self._outgoing, []
        if not self._transport.is_closing():
            self._transport.write(make_frame(_encode_frame(items)))

    def _beat(self) -> None:
        """Counts beats rather than seconds, so that a pause of this process is not blamed on the peer."""
        self._num_missed += 1
        if self._num_missed > MAX_MISSED_HEARTBEATS:
            self.abort()
        else:
            self._flush()
            self._heartbeat = self._loop.call_later(HEARTBEAT_S, self._beat)
