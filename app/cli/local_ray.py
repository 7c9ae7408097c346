"""The variables under which a Ray cluster keeps to this machine, for `stopline serve` and `serve run`."""

import json
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from stopline.app.graph.settings import MAX_CALL_BYTES
from stopline.deployments.engine.mpi.mpirun import python_path
from stopline.deployments.serving import ray_compat

DEFAULTS = {"placement": "colocated"}  # on one machine, further processes only add hops

# Ray reads these when it is imported or started.
LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite the name, on any system: the node is 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    # The machine has other work. Ray would run us at niceness 15, and kill a proxy that takes 15 s to start.
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",
    # Serve replaces a proxy at its third missed check: soon if it has died, but not for being busy.
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "1",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "30",
    "RAY_raylet_start_wait_time_s": "90",
    # Workers that start ahead lack the replicas' variables, so Ray could not use them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}

# Serve's proxy starts before any application, so its variables cannot wait to be set by one.
PROXY_DEFAULTS = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "stopline.proxy_middleware"}

# Ray's usual periods suit a large cluster. On one machine they only keep an idle server busy.
_SLOW_POLLING = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "5000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_task_events_report_interval_ms": "0",  # off: the only tasks are health checks and reports
    "RAY_event_stats": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
}

# With these, the proxy spends a third less on each token that it streams to Triton's gRPC clients.
TRANSPORT = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(MAX_CALL_BYTES),
}

_WORKER_VARIABLE = "STOPLINE_WORKER"


@contextmanager
def no_cloud_lookup() -> Iterator[dict[str, str]]:
    """Variables under which Ray starts without asking the cloud metadata addresses who hosts it.

    Only a launcher's `~/ray_bootstrap_config.yaml` stops that, so Ray gets a home folder with one. Its other
    entries link to the real home's, where caches and credentials are.
    """
    with TemporaryDirectory(prefix="stopline-home-") as folder:
        home = Path(folder)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        for entry in Path.home().glob("*"):
            if entry.name not in (".ray", "ray_bootstrap_config.yaml"):  # Ray writes no token through a link
                (home / entry.name).symlink_to(entry)
        yield {"HOME": folder}


def ray_environment(
    max_body_size: int | None, directory: str | None = None, next_hook: str | None = None
) -> dict[str, str]:
    """This process's variables, with those that keep a new Ray and its workers on loopback.

    Workers run in `directory` with the present home, and call `next_hook` when they start.
    """
    defaults = PROXY_DEFAULTS | _SLOW_POLLING
    if max_body_size:
        defaults[ray_compat.GRPC_LIMIT_VARIABLE] = str(min(max_body_size, 2**31 - 1))
    worker = {"directory": directory, "home": str(Path.home()), "next_hook": next_hook}
    return {
        **defaults,
        **os.environ,
        **LOCAL_ENVIRONMENT,
        ray_compat.WORKER_HOOK_VARIABLE: f"{__name__}.{set_up_worker.__name__}",
        _WORKER_VARIABLE: json.dumps(worker),
        "PYTHONPATH": python_path(),
    }


def set_up_worker() -> None:
    setup = json.loads(os.environ[_WORKER_VARIABLE])
    os.environ["HOME"] = setup["home"]
    if setup["directory"]:
        os.chdir(setup["directory"])
    ray_compat.keep_grpc_on_loopback()
    if setup["next_hook"]:
        pkgutil.resolve_name(setup["next_hook"])()
