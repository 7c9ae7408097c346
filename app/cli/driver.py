"""The child that starts Ray, deploys the graph, and drains it when told to."""

import os
import re
import time
from multiprocessing.connection import Connection
from pathlib import Path

import ray
from ray import cloudpickle, serve

from stopline.app.cli.child import run_as_child
from stopline.app.cli.local_ray import no_cloud_lookup, worker_runtime_env
from stopline.deployments.errors import StartupError

_APPLICATION = "default"
_OBJECT_STORE_BYTES = 512 * 2**20  # only large prompts pass through it
_RAY_CONFIG = {
    "metrics_report_interval_ms": 2000,
    # Workers that start ahead lack our set-up, so Ray could not use them.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


def drive(pipe: Connection) -> None:
    """Answers three messages in turn: the addresses, the graph, and "drain"."""
    addresses, directory = pipe.recv()
    runtime_env = worker_runtime_env(addresses.grpc, directory)
    with no_cloud_lookup() as variables:
        os.environ.update(variables)
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            runtime_env=runtime_env,
            _temp_dir=str(Path.cwd()),
            _system_config=_RAY_CONFIG,
        )
        serve.start(
            http_options={"host": addresses.host, "port": addresses.port},
            grpc_options={
                "port": addresses.grpc_port,
                "grpc_servicer_functions": ["stopline.add_triton_servicer"],
            },
            logging_config={"enable_access_log": False},
        )
        pipe.send(None)
        _deploy(pipe)
        pipe.recv()
        serve.delete(_APPLICATION, _blocking=False)  # to block would give up after a minute
        while _APPLICATION in serve.status().applications:
            time.sleep(0.1)
        pipe.send(None)


def _deploy(pipe: Connection) -> None:
    graph = cloudpickle.loads(pipe.recv())
    try:
        serve.run(graph, name=_APPLICATION)
    except RuntimeError as error:
        # The error only names the stages that failed. Their statuses say why.
        application = serve.status().applications.get(_APPLICATION)
        reports = [stage.message for stage in application.deployments.values()] if application else []
        raise StartupError(find_cause("\n".join([str(error), *reports]))) from None
    pipe.send(None)


def find_cause(failure: str) -> str:
    """The one line that matters in Serve's report of a failed deployment, which nests tracebacks."""
    if ours := re.findall(r"^(?:[\w.]+\.)?StartupError: (.+)$", failure, re.MULTILINE):
        return str(ours[-1]).strip()
    others = re.findall(r"^[\w.]+(?:Error|Exception): .+$", failure, re.MULTILINE)
    return f"{others[-1] if others else failure.strip().splitlines()[0]} (--verbose shows the log)"


if __name__ == "__main__":
    run_as_child(drive)
