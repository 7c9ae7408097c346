"""The child that starts Ray, deploys the graph, and drains it when told to."""

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import psutil
import ray
from ray import cloudpickle, serve

from stopline.app.cli.local_ray import no_cloud_lookup
from stopline.app.cli.serve.addresses import Addresses
from stopline.app.cli.serve.child import run_as_child
from stopline.app.graph.draining import drain
from stopline.app.graph.failures import find_cause
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.serving.ray_compat import confirm_narrow

_APPLICATION = "default"
_OBJECT_STORE_BYTES = 512 * 2**20  # only large prompts pass through it
_TIMED_OUT = re.compile(r"timed? ?out|failed to start ?up|unable to connect", re.IGNORECASE)


def drive(pipe: Connection) -> None:
    """Answers three messages in turn: the addresses, the graph, and the order to drain."""
    addresses = pipe.recv()
    with no_cloud_lookup() as variables:
        os.environ.update(variables)
        with explaining_timeouts():
            _start_ray(addresses)
        pipe.send(None)
        _deploy(pipe.recv())
        if addresses.is_loopback:
            confirm_narrow(addresses.grpc_port, psutil.Process())
        pipe.send(None)
        pipe.recv()
        drain()
        for name in serve.status().applications:  # `stopline apply` adds some
            serve.delete(name)
        pipe.send(None)


@contextmanager
def explaining_timeouts() -> Iterator[None]:
    """Ray's parts each time out in their own words, and mostly as a plain `Exception`."""
    try:
        yield
    except Exception as error:
        if not _TIMED_OUT.search(f"{type(error).__name__}: {error}"):
            raise
        traceback.print_exc()
        raise StartupError(
            f"Ray did not start in time. This machine has a load of {os.getloadavg()[0]:.0f} on "
            f"{os.cpu_count()} core(s); try again when it is less busy (--verbose shows the log)"
        ) from None


def _start_ray(addresses: Addresses) -> None:
    ray.init(address="local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES)
    serve.start(
        http_options={"host": addresses.host, "port": addresses.port},
        grpc_options={
            "port": addresses.grpc_port,
            "grpc_servicer_functions": ["stopline.add_triton_servicer"],
        },
        logging_config={"enable_access_log": False},
    )


def _deploy(pickled: bytes) -> None:
    graph = cloudpickle.loads(pickled)
    try:
        serve.run(graph, name=_APPLICATION)
    except RuntimeError as error:
        # The error only names the stages that failed. Their statuses say why.
        application = serve.status().applications.get(_APPLICATION)
        reports = [stage.message for stage in application.deployments.values()] if application else []
        raise StartupError(find_cause("\n".join([str(error), *reports]))) from None


if __name__ == "__main__":
    run_as_child(drive)
