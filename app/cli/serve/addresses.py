"""Where the server listens."""

import errno
import ipaddress
import socket
from dataclasses import dataclass, replace

from stopline.deployments.messages.errors import StartupError
from stopline.deployments.serving.ray_compat import join_address

_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Addresses:
    host: str
    port: int
    grpc_port: int

    def resolve(self) -> "Addresses":
        """The same with a numeric host, once both ports have been found free. Raises `StartupError`."""
        if self.port == self.grpc_port:
            raise StartupError(f"--port and --grpc-port are both {self.port}: change one")
        try:
            found = socket.getaddrinfo(self.host.strip("[]"), None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise StartupError(f"--host {self.host!r} is not an address or a known name") from None
        family, _, _, _, (host, *_) = min(found)  # IPv4, if the name has both
        for flag, port in (("--port", self.port), ("--grpc-port", self.grpc_port)):
            try:
                socket.create_server((host, port), family=family).close()
            except OSError as error:
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise StartupError(f"--host {self.host} is not an address of this machine") from None
                problem = "needs privileges" if error.errno == errno.EACCES else "is in use"
                raise StartupError(f"port {port} {problem}: choose another with {flag}") from None
        return replace(self, host=str(host))

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def url(self) -> str:
        """For a client on this machine."""
        return f"http://{join_address(_OWN_ADDRESS.get(self.host, self.host), self.port)}"

    @property
    def http(self) -> str:
        return join_address(self.host, self.port)

    @property
    def grpc(self) -> str:
        return join_address(self.host, self.grpc_port)
