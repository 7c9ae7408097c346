"""The one place that reaches past a library's public API. Only `stopline serve` loads it.

Serve binds its public gRPC port, and a port in each replica, to every interface and has no option for it. A
replica's port takes pickled calls, which Ray 2.55 does not authenticate. So grpc's server class is patched.
"""

import ipaddress

import psutil

from stopline.deployments.errors import StartupError

_EVERY_INTERFACE = "[::]:"


def bind_narrowly(grpc_address: str) -> None:
    """Moves the public port to `grpc_address`, and every other to loopback, in this process."""
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port

    def add_narrow_port(server: Server, address: str) -> int:
        if address.startswith(_EVERY_INTERFACE):
            port = address.removeprefix(_EVERY_INTERFACE)
            address = grpc_address if grpc_address.endswith(f":{port}") else f"127.0.0.1:{port}"
        return int(add_port(server, address))

    Server.add_insecure_port = add_narrow_port


def confirm_narrow(grpc_port: int, process: psutil.Process) -> None:
    """Raises `StartupError` if the patch no longer works, and a descendant has that port wide open."""
    for child in process.children(recursive=True):
        try:
            bound = [each.laddr for each in child.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        except psutil.Error:
            continue
        if any(port == grpc_port and ipaddress.ip_address(host).is_unspecified for host, port in bound):
            raise StartupError(
                "this version of Ray or grpc opens its gRPC ports to the network, whatever --host says; "
                "install the versions that Stopline's pyproject.toml allows"
            )
