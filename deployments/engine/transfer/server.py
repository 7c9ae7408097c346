"""Gives a rank's blocks to other groups' ranks."""

import contextlib
import secrets
import socket
import threading

import msgspec
import numpy as np

from stopline.deployments.channel import Address
from stopline.deployments.channel.tls import SECRET_BYTES, make_server_context
from stopline.deployments.engine.transfer import wire
from stopline.deployments.engine.transfer.inventory import Inventory

_MAX_CONNECTIONS = 256
_GREETING_S = 5.0
_SILENCE_S = 60.0
_MAX_READERS = 4  # at once, each with a piece of the device's memory


class BlockServer:
    """A thread for each connection."""

    def __init__(self, inventory: Inventory, host: str) -> None:
        self._inventory = inventory
        self._context, certificate = make_server_context()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=_MAX_CONNECTIONS)
        self.address = Address(
            host, self._listener.getsockname()[1], certificate, secrets.token_bytes(SECRET_BYTES)
        )
        self._connections: set[socket.socket] = set()
        self._readers = threading.Semaphore(_MAX_READERS)
        threading.Thread(target=self._accept, name="kv-server", daemon=True).start()

    def close(self) -> None:
        for each in (self._listener, *self._connections.copy()):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(each, socket.SHUT_RDWR)  # wakes its thread, and leaves TLS to that
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                plain, _ = self._listener.accept()
                with plain:
                    if len(self._connections) < _MAX_CONNECTIONS:
                        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        connection = self._context.wrap_socket(plain, True, do_handshake_on_connect=False)
                        self._connections.add(connection)
                        threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError, msgspec.DecodeError):
                connection.settimeout(_GREETING_S)
                if secrets.compare_digest(wire.receive_bytes(connection, SECRET_BYTES), self.address.secret):
                    connection.settimeout(_SILENCE_S)
                    while True:
                        self._answer(connection, wire.receive(connection, wire.Ask))
        finally:
            self._connections.remove(connection)

    def _answer(self, connection: socket.socket, ask: wire.Ask) -> None:
        self._inventory.wait(ask.pool, ask.hashes, ask.goal, ask.wait_s)
        with self._readers:
            places, rows = self._inventory.read(ask.pool, ask.hashes)
        if sum(each.size for each in ask.ranges) < rows.shape[1]:
            rows = np.concatenate(
                [rows[:, each.source : each.source + each.size] for each in ask.ranges], axis=1
            )
        wire.send(connection, places)
        connection.sendall(wire.as_bytes(rows))
