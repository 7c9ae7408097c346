import subprocess
import sys

import grpc
import psutil
import pytest
from grpc.aio._server import Server

from stopline.deployments.messages.errors import StartupError
from stopline.deployments.serving.ray_compat import confirm_narrow, keep_grpc_on_loopback


async def test_a_grpc_port_for_every_interface_is_moved_to_loopback(monkeypatch):
    monkeypatch.setattr(Server, "add_insecure_port", Server.add_insecure_port)  # to undo the patch
    keep_grpc_on_loopback()
    server = grpc.aio.server()
    port = server.add_insecure_port("[::]:0")
    await server.start()
    hosts = [each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port]
    await server.stop(None)
    assert [host.removeprefix("::ffff:") for host in hosts] == ["127.0.0.1"]


def test_a_port_that_escaped_the_patch_stops_the_server():
    listen = (
        "import socket; s = socket.create_server(('', 0)); print(s.getsockname()[1], flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", listen], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        port = int(child.stdout.readline())
        with pytest.raises(StartupError, match="opens its gRPC ports"):
            confirm_narrow(port, psutil.Process())
        child.communicate(b"\n")
