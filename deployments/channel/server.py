"""The end of the channel that takes calls."""

import asyncio
import contextvars
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec

from stopline.deployments.channel.tls import SECRET_BYTES, Address, make_server_context
from stopline.deployments.channel.wire import Connection, Kind
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import Method

logger = logging.getLogger("ray.serve")


class IncomingCall:
    """A handler's view of its caller."""

    def __init__(self, connection: Connection, number: int, method: Method) -> None:
        self._connection, self._number, self._method = connection, number, method
        self._on_feedback: Callable[[Any], None] | None = None
        self._early_feedback: list[Any] = []

    def send(self, row: object) -> None:
        self._connection.send(Kind.ROW, self._number, self._method.row.encode(row))

    def listen(self, on_feedback: Callable[[Any], None]) -> None:
        self._on_feedback = on_feedback
        while self._early_feedback:
            on_feedback(self._early_feedback.pop(0))

    def feedback_received(self, payload: bytes) -> None:
        (self._on_feedback or self._early_feedback.append)(self._method.feedback.decode(payload))


# It is cancelled when its caller leaves or is lost. A `ServingError` that it raises reaches the caller.
Handler = Callable[[Any, IncomingCall], Awaitable[Any]]


class Server:
    def __init__(self, handlers: Mapping[Method, Handler]) -> None:
        self.methods = {method.name: (method, handler) for method, handler in handlers.items()}
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self.is_leaving = False
        self.num_open = 0
        self._connections: set[_ServerConnection] = set()
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self._open_s, self._counted_at = 0.0, time.monotonic()

    async def listen(self, host: str) -> Address:
        context, certificate = make_server_context()
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: _ServerConnection(self), host, 0, ssl=context
        )
        return Address(host, self._listener.sockets[0].getsockname()[1], certificate, self.secret)

    def leave(self) -> None:
        """Tells every caller to go elsewhere. Open calls go on, and so do those already on their way."""
        if not self.is_leaving:
            self.is_leaving = True
            self._listener.close()
            for connection in self._connections:
                connection.send(Kind.LEAVING)

    async def drain(self) -> None:
        """Leaves, and returns once every caller has had all its results."""
        self.leave()
        await self._is_empty.wait()

    def close(self) -> None:
        """As if the process had died."""
        self._listener.close()
        for connection in list(self._connections):
            connection.abort()

    def count_open_s(self, change: int = 0) -> float:
        """The time for which calls have been open, summed over all of them since the start."""
        now = time.monotonic()
        self._open_s += self.num_open * (now - self._counted_at)
        self.num_open, self._counted_at = self.num_open + change, now
        return self._open_s

    def add(self, connection: "_ServerConnection") -> None:
        self._connections.add(connection)
        self._is_empty.clear()
        if self.is_leaving:
            connection.send(Kind.LEAVING)

    def discard(self, connection: "_ServerConnection") -> None:
        self._connections.discard(connection)
        if not self._connections:
            self._is_empty.set()


_decode_opening = msgspec.msgpack.Decoder(tuple[str, memoryview]).decode


class _ServerConnection(Connection):
    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server
        self._secret: bytes | None = b""  # as much as has come, until it is proven
        self._calls: dict[int, tuple[IncomingCall, asyncio.Task[None]]] = {}

    def data_received(self, data: bytes) -> None:
        if self._secret is not None:
            self._secret += data
            if len(self._secret) < SECRET_BYTES:
                return
            if not secrets.compare_digest(self._secret[:SECRET_BYTES], self._server.secret):
                self.abort()
                return
            data, self._secret = self._secret[SECRET_BYTES:], None
            self._server.add(self)
        super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for _, task in self._calls.values():
            task.cancel()
        self._server.discard(self)

    def item_received(self, kind: Kind, number: int, payload: bytes) -> None:
        if kind is Kind.OPEN:
            self._open(number, *_decode_opening(payload))
        elif number in self._calls:
            call, task = self._calls[number]
            if kind is Kind.CANCEL:
                task.cancel()
                return
            try:
                call.feedback_received(payload)
            except Exception as error:
                self._fail(number, error)
                task.cancel()

    def _open(self, number: int, name: str, argument: memoryview) -> None:
        if name not in self._server.methods:
            self._fail(number, ServingError("unavailable", f"this replica has no method {name}"))
            return
        method, handler = self._server.methods[name]
        call, load = IncomingCall(self, number, method), int(not method.is_subscription)

        async def run() -> None:
            try:
                result = await handler(method.argument.decode(argument), call)
                self.send(Kind.RESULT, number, method.result.encode(result))
            except Exception as error:
                self._fail(number, error)

        def forget(task: asyncio.Task[None]) -> None:
            del self._calls[number]
            self._server.count_open_s(-load)
            # A caller that is still there would wait for ever: after a stray cancellation, or a Rust panic.
            if task.cancelled():
                self._fail(number, ServingError("unavailable", "the replica gave the request up"))
            elif error := task.exception():
                self._fail(number, error)

        # A call inherits nothing from whatever accepted its connection.
        task = contextvars.Context().run(self._loop.create_task, run())
        task.add_done_callback(forget)
        self._calls[number] = call, task
        self._server.count_open_s(load)

    def _fail(self, number: int, error: BaseException) -> None:
        if isinstance(error, ServingError):
            failure = error.failure
        else:
            logger.error("A call from another stage failed.", exc_info=error)
            failure = Failure("internal", "internal error; see the server's log")
        self.send(Kind.FAILURE, number, msgspec.msgpack.encode(failure))
