"""The receiving end of the channel."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from types import UnionType
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from stopline.deployments.channel.wire import Reader, Reply, open_socket
from stopline.deployments.messages import Done, Failure, Feedback, Route
from stopline.deployments.messages.errors import ReplicaLostError, ServingError

Row = TypeVar("Row")

LATE_ROWS_S = 10.0  # how long rows may trail their call's result
PROBE_S = 2.0
_NO_EXECUTION = -1


def _lost_rows() -> ServingError:
    return ServingError("unavailable", "tokens were lost between two stages")


class Subscription(Generic[Row]):
    """One call's rows, handed on in order and once each, or else an error."""

    def __init__(
        self, route: Route, on_row: Callable[[Row], None], reply: Callable[[bytes, Reply], bool]
    ) -> None:
        self.route = route
        self.num_rows = 0
        self._on_row = on_row
        self._reply = reply
        self._peer = b""
        self._execution: int | None = None
        self._expected_rows: int | None = None
        self._settled: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    async def follow(self, call: Awaitable[Done | Failure]) -> None:
        """Waits for the call and all its rows. Raises what `on_row` raised, or `ServingError`."""
        result = asyncio.ensure_future(call)
        try:
            either: list[asyncio.Future[Any]] = [result, self._settled]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            self._raise_if_failed()
            done = result.result()
        finally:
            if not result.cancel() and not result.cancelled():
                result.exception()  # seen, even if another error is the one that we raise
        if isinstance(done, Failure):
            raise ServingError.from_failure(done)
        if self.num_rows < done.num_rows:
            self._expected_rows = done.num_rows
            await asyncio.wait([self._settled], timeout=LATE_ROWS_S)
            self._raise_if_failed()
        if self.num_rows != done.num_rows:
            raise _lost_rows()

    def tell(self, feedback: Feedback) -> None:
        """Passes `feedback` to the sender, once it has sent a row."""
        if self._execution is not None:
            self._reply(self._peer, (self._execution, feedback))

    def fail(self, error: Exception) -> None:
        """Stops the rows, and has `follow` raise `error`."""
        if not self._settled.done():
            self._settled.set_result(error)

    def _raise_if_failed(self) -> None:
        if self._settled.done() and (error := self._settled.result()):
            raise error

    def _deliver(self, peer: bytes, execution: int, offset: int, row: Row | None) -> None:
        if self._settled.done():
            return
        if self._execution is None:
            self._peer, self._execution = peer, execution
        if execution != self._execution or offset != self.num_rows:
            self.fail(_lost_rows())
            return
        if row is None:
            return
        self.num_rows += 1
        try:
            self._on_row(row)
        except Exception as error:
            self.fail(error)
        if self.num_rows == self._expected_rows and not self._settled.done():
            self._settled.set_result(None)


class Inbox(Generic[Row]):
    def __init__(self, row_type: type[Row] | UnionType, host: str, sending_stage: str) -> None:
        self._sending_stage = sending_stage
        self._decode = msgspec.msgpack.Decoder(list[tuple[int, int, int, row_type | None]]).decode  # type: ignore[valid-type]
        self._subscriptions: dict[int, Subscription[Row]] = {}
        self._ids = itertools.count()
        self._key, secret_key = zmq.curve_keypair()
        self._socket = open_socket(zmq.ROUTER)
        self._socket.curve_secretkey = secret_key
        self._socket.curve_server = True
        self._socket.router_mandatory = True  # so that sending to a peer that has gone raises
        self._socket.ipv6 = ":" in host
        self._socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        self._endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._reader = Reader(self._socket, self._receive)
        self._probing = asyncio.create_task(self._probe_senders())

    @contextmanager
    def subscribe(self, on_row: Callable[[Row], None]) -> Iterator[Subscription[Row]]:
        number = next(self._ids)
        subscription = Subscription(Route(self._endpoint, self._key, number), on_row, self._reply)
        self._subscriptions[number] = subscription
        try:
            yield subscription
        finally:
            del self._subscriptions[number]

    def close(self) -> None:
        self._probing.cancel()
        self._reader.close()

    def _receive(self, message: list[bytes]) -> None:
        peer, frame = message
        for number, execution, offset, row in self._decode(frame):
            if subscription := self._subscriptions.get(number):
                subscription._deliver(peer, execution, offset, row)
            else:
                self._reply(peer, (execution, None))

    def _reply(self, peer: bytes, reply: Reply) -> bool:
        """False if the peer has gone."""
        try:
            self._socket.send_multipart([peer, msgspec.msgpack.encode(reply)])
        except zmq.ZMQError:
            return False
        finally:
            self._reader.recheck()
        return True

    async def _probe_senders(self) -> None:
        """Serve can take minutes to fail a call to a node that has dropped off the network."""
        while True:
            await asyncio.sleep(PROBE_S)
            peers = {subscription._peer for subscription in self._subscriptions.values()}
            gone = {peer for peer in peers if peer and not self._reply(peer, (_NO_EXECUTION, None))}
            for subscription in self._subscriptions.values():
                if subscription._peer in gone:
                    subscription.fail(ReplicaLostError(self._sending_stage))
