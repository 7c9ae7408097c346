"""The end of the channel that makes calls."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import msgspec

from stopline.deployments.channel.tls import Address, make_client_context
from stopline.deployments.channel.wire import Connection, Kind
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import ReplicaLostError, ServingError
from stopline.deployments.messages.methods import Method

OnRow = Callable[[Any], None]


def _expect_no_row(row: object) -> None:
    raise TypeError("this call takes no rows")


class Call:
    """Leaving its `with` block cancels it at the server, unless it has ended."""

    def __init__(self, peer: "Peer", number: int, method: Method, on_row: OnRow) -> None:
        self.method = method
        # It raises `ServingError`, `ReplicaLostError` among them, or whatever `on_row` raised.
        self.result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._peer, self._number, self._on_row = peer, number, on_row
        self._has_ended = False

    def tell(self, feedback: object) -> None:
        self._peer.send(Kind.FEEDBACK, self._number, self.method.feedback.encode(feedback))

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._has_ended:
            self._peer.send(Kind.CANCEL, self._number)
        if not self.result.cancel() and not self.result.cancelled():
            self.result.exception()  # seen, even if the caller left for another reason
        self._peer.forget(self._number)

    def item_received(self, kind: Kind, payload: bytes) -> None:
        if self.result.done():
            return
        try:
            if kind is Kind.ROW:
                self._on_row(self.method.row.decode(payload))
                return
            self._has_ended = True
            if kind is Kind.FAILURE:
                raise ServingError.from_failure(msgspec.msgpack.decode(payload, type=Failure))
            self.result.set_result(self.method.result.decode(payload))
        except Exception as error:
            self.result.set_exception(error)


class Peer(Connection):
    """The connection to one replica."""

    def __init__(self, stage: str, name: str) -> None:
        super().__init__()
        self.name = name
        self.num_open = 0  # subscriptions aside
        self.is_leaving = self.is_auxiliary = self.is_successor = False
        self.retired = asyncio.Event()  # it is leaving or lost, so make no more calls
        self._stage = stage
        self._is_lost = False
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count()

    async def connect(self, address: Address) -> None:
        """Raises `OSError`."""
        self.is_auxiliary, self.is_successor = address.is_auxiliary, address.is_successor
        context = make_client_context(address)
        await self._loop.create_connection(lambda: self, address.host, address.port, ssl=context)
        self._transport.write(address.secret)

    def open(self, method: Method, argument: object = None, on_row: OnRow = _expect_no_row) -> Call:
        if self._is_lost:
            raise ReplicaLostError(self._stage)
        number = next(self._numbers)
        self.send(Kind.OPEN, number, msgspec.msgpack.encode((method.name, method.argument.encode(argument))))
        call = self._calls[number] = Call(self, number, method, on_row)
        self.num_open += not method.is_subscription
        return call

    async def call(self, method: Method, argument: object = None, on_row: OnRow = _expect_no_row) -> Any:
        with self.open(method, argument, on_row) as call:
            return await call.result

    def forget(self, number: int) -> None:
        self.num_open -= not self._calls.pop(number).method.is_subscription
        self._close_if_done()

    def item_received(self, kind: Kind, number: int, payload: bytes) -> None:
        if kind is Kind.LEAVING:
            self.is_leaving = True
            self.retired.set()
            self._close_if_done()
        elif call := self._calls.get(number):
            call.item_received(kind, payload)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._is_lost = True
        self.retired.set()
        for call in self._calls.values():
            if not call.result.done():
                call.result.set_exception(ReplicaLostError(self._stage))

    def _close_if_done(self) -> None:
        if self.is_leaving and not self.num_open:
            self.close()
