"""What the two ends of the channel share: the frames' layout, and ZeroMQ sockets on an event loop.

Frames go over TCP on the node's address, encrypted with CurveZMQ. A sender cannot finish the handshake
without the inbox's public key, which never crosses this wire and is told only inside Serve calls. So the key
is the secret that keeps strangers out.
"""

import asyncio
from collections.abc import Callable

import zmq

from stopline.deployments.messages import Feedback

# A frame is a list of (subscription, execution, offset, row). Serve may run one call twice; `execution`
# tells the runs apart, and `offset` counts the rows of each. A run opens with a row of None.
# A reply is (execution, feedback). None for the feedback means that nobody listens to that execution.
Reply = tuple[int, Feedback | None]

HEARTBEAT_MS = 2_000
SILENCE_MS = 15_000  # a peer that answers no heartbeat for this long is gone
_MESSAGES_PER_PASS = 32


def open_socket(kind: int) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.sndhwm = socket.rcvhwm = 0  # sends never block or drop; `max_tokens` bounds what can pile up
    socket.heartbeat_ivl = HEARTBEAT_MS
    socket.heartbeat_timeout = SILENCE_MS
    return socket


class Reader:
    """Calls `on_message` for each message of a socket, with no task or future in between."""

    def __init__(self, socket: zmq.Socket, on_message: Callable[[list[bytes]], None]) -> None:
        self._socket = socket
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._loop.add_reader(self._descriptor, self._drain)
        self._loop.call_soon(self._drain)

    def recheck(self) -> None:
        """Call after each send: the descriptor signals only edges, and a send may swallow one."""
        if self._has_message():
            self._loop.call_soon(self._drain)

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close()

    def _has_message(self) -> bool:
        return not self._socket.closed and bool(int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN.value)

    def _drain(self) -> None:
        try:
            for _ in range(_MESSAGES_PER_PASS):
                if not self._has_message():
                    return
                self._on_message(self._socket.recv_multipart())
        except Exception:
            self.recheck()
            raise
        self.recheck()
