"""All that reaches past the public APIs of Ray and grpc, or differs between Ray's versions.

pyproject.toml bounds Ray to the versions on which this has run. Each function imports what it needs, since
the command line loads this module and must start at once. The one other such place is in `autoscaling.py`,
since Serve's controller cannot import this.
"""

import asyncio
import ipaddress
import os
from typing import Any

import psutil

from stopline.deployments.messages.config import Limits
from stopline.deployments.messages.errors import StartupError

# Unlike the `worker_process_setup_hook` of a job, which sets it, this reaches the workers of every job.
WORKER_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
GRPC_LIMIT_VARIABLE = "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE"
HEAD_NODE_RESOURCE = "node:__internal_head__"


class AsgiApp:
    """A base for what `serve.ingress` is given, if that is no FastAPI app."""

    def add_exception_handler(self, *_: Any) -> None:
        """Ray 2.55 calls this on any app. Ours turns exceptions into each API's own errors."""


def scales_by_serves_own_policy() -> bool:
    """In a replica. A config's `autoscaling_config` replaces ours whole, the policy included."""
    from ray import serve

    config = serve.get_replica_context()._deployment_config.autoscaling_config
    return bool(
        config and config.min_replicas < config.max_replicas and config.policy.is_default_policy_function()
    )


def would_start_ray(address: str | None) -> bool:
    """Whether `ray.init(address)` would start a cluster rather than join one."""
    from ray._private import services

    found = services.get_ray_address_from_environment(address, None)  # type: ignore[arg-type]
    return address == "local" or found in (None, "local")


def keep_node_on_loopback() -> None:
    """For a process that imported Ray before `LOCAL_ENVIRONMENT` was set, and whose Ray others here may join.

    `ray.init("auto")` reads the address on the raylet's command line, and would replace a plain 127.0.0.1
    with the machine's own address, where nothing listens. It leaves IPv6's spelling of it alone.
    """
    from ray._private import ray_constants, services

    start_raylet = services.start_raylet

    def start_findable_raylet(redis_address: str, gcs_address: str, *args: Any, **kwargs: Any) -> Any:
        gcs_address = gcs_address.replace("127.0.0.1:", "[::ffff:127.0.0.1]:")
        return start_raylet(redis_address, gcs_address, *args, **kwargs)

    ray_constants.ENABLE_RAY_CLUSTER = False
    services.start_raylet = start_findable_raylet  # type: ignore[assignment]


def ignore_config_host() -> None:
    """Has `serve run` give a config the host that it gives an import path: loopback, not every interface."""
    from ray.serve._private import api

    start = api.serve_start

    def start_on_default_host(http_options: dict[str, Any], **options: Any) -> Any:
        return start({name: value for name, value in http_options.items() if name != "host"}, **options)

    api.serve_start = start_on_default_host  # type: ignore[assignment]


def keep_grpc_on_loopback() -> None:
    """In this process. Serve opens a port in each replica to every interface, and it takes pickled calls."""
    from grpc.aio._server import Server

    add_port = Server.add_insecure_port

    def add_narrow_port(server: Server, address: str) -> int:
        return int(add_port(server, address.replace("[::]:", "127.0.0.1:")))

    Server.add_insecure_port = add_narrow_port


def follow_http_host(server: Any) -> None:
    """Has Serve's public gRPC server, once it is started, listen where HTTP does and refuse huge messages.

    Serve has bound it to every interface, with a limit of 2 GiB, before it calls any code of ours. Neither
    can be changed, so another server takes over its handlers and its port.
    """
    import grpc
    from ray.serve.context import _get_global_client

    start = server.start

    def read_http_host() -> str:
        client: Any = _get_global_client()
        return str(client.http_config.host)

    async def start_another() -> None:
        host = await asyncio.to_thread(read_http_host)
        before = _listening(psutil.Process())
        await start()  # only a started server lets go of its port
        await server.stop(None)
        [port] = {port for _, port in before - _listening(psutil.Process())}
        limit = int(os.environ.get(GRPC_LIMIT_VARIABLE) or Limits().max_body_size)
        another = grpc.aio.server(
            handlers=[handler for handlers in server.generic_rpc_handlers for handler in handlers],
            options=[("grpc.max_receive_message_length", limit), ("grpc.so_reuseport", 0)],
        )
        # To grpc, 0.0.0.0 is every interface of both families.
        another.add_insecure_port(join_address("0.0.0.0" if host == "::" else host, port))
        await another.start()
        server.stop, server.wait_for_termination = another.stop, another.wait_for_termination

    server.start = start_another


def confirm_narrow(grpc_port: int, process: psutil.Process) -> None:
    """Raises `StartupError` if the patches no longer work, and a descendant has that port wide open."""
    bound = {each for child in process.children(recursive=True) for each in _listening(child)}
    if any(port == grpc_port and ipaddress.ip_address(host).is_unspecified for host, port in bound):
        raise StartupError(
            "this version of Ray or grpc opens its gRPC ports to the network, whatever --host says; "
            "install the versions that Stopline's pyproject.toml allows"
        )


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listening(process: psutil.Process) -> set[Any]:
    try:
        return {each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    except psutil.Error:
        return set()
