"""The sending end of the channel."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
import zmq

from stopline.deployments.channel.wire import SILENCE_MS, Reader, Reply, open_socket
from stopline.deployments.messages import Feedback, Route

_encode = msgspec.msgpack.Encoder().encode
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class _Connection:
    """To one inbox. It is never reopened, since rows may have been lost with it."""

    def __init__(self, route: Route, on_lost: Callable[[], object]) -> None:
        self.senders: dict[int, Sender] = {}
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._rows: list[tuple[int, int, int, object]] = []
        self._socket = socket = open_socket(zmq.DEALER)
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = route.key
        socket.ipv6 = "[" in route.endpoint
        socket.reconnect_ivl = -1
        socket.connect_timeout = SILENCE_MS
        endings = socket.get_monitor_socket(
            zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, f"inproc://{secrets.token_hex()}"
        )
        self._monitor = Reader(endings, lambda _: self.close())
        socket.connect(route.endpoint)
        self._reader = Reader(socket, self._receive)

    def add(self, row: tuple[int, int, int, object]) -> None:
        if not self._rows:
            self._loop.call_soon(self._flush)
        self._rows.append(row)

    def close(self) -> None:
        if self._socket.closed:
            return
        self._socket.disable_monitor()
        self._monitor.close()
        self._reader.close()
        self._on_lost()
        for sender in list(self.senders.values()):
            sender.on_abandoned()

    def _flush(self) -> None:
        rows, self._rows = self._rows, []
        if self._socket.closed:
            return
        try:
            self._socket.send(_encode(rows), zmq.DONTWAIT)
        except zmq.Again:  # with no limit on the queue, this means that the connection has just ended
            self.close()
        self._reader.recheck()

    def _receive(self, message: list[bytes]) -> None:
        execution, feedback = _decode_reply(message[0])
        if sender := self.senders.get(execution):
            if feedback is None:
                sender.on_abandoned()
            else:
                sender.on_feedback(feedback)


class Sender:
    """Sends the rows of one execution of a call."""

    def __init__(
        self,
        connection: _Connection,
        subscription: int,
        on_abandoned: Callable[[], None],
        on_feedback: Callable[[Feedback], None],
    ) -> None:
        self.execution = secrets.randbits(63)
        self.num_rows = 0
        self.on_abandoned = on_abandoned
        self.on_feedback = on_feedback
        self._connection = connection
        self._subscription = subscription
        connection.add((subscription, self.execution, 0, None))  # tells the inbox whom to watch

    def send(self, row: object) -> None:
        """Never blocks. The row is encoded later in this pass of the loop, so leave it as it is."""
        self._connection.add((self._subscription, self.execution, self.num_rows, row))
        self.num_rows += 1


class Outbox:
    def __init__(self) -> None:
        self._connections: dict[bytes, _Connection] = {}

    @contextmanager
    def open(
        self,
        route: Route,
        on_abandoned: Callable[[], None],
        on_feedback: Callable[[Feedback], None] = lambda _: None,
    ) -> Iterator[Sender]:
        """`on_abandoned` is called, maybe more than once, if the inbox is gone or has stopped listening."""
        connection = self._connections.get(route.key)
        if connection is None:
            connection = _Connection(route, lambda: self._connections.pop(route.key))
            self._connections[route.key] = connection
        sender = Sender(connection, route.subscription, on_abandoned, on_feedback)
        connection.senders[sender.execution] = sender
        try:
            yield sender
        finally:
            del connection.senders[sender.execution]

    def close(self) -> None:
        for connection in list(self._connections.values()):
            connection.close()
