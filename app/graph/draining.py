"""Stops a server from the front to the back.

Serve stops all the stages of an application at once, which fails a request that is between two of them. And
on Ctrl-C or SIGTERM, `serve run` ends the proxy first, which cuts every stream. So the ingress is closed and
emptied before Serve is told anything.
"""

import time

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

INGRESS = "Ingress"
_PAUSE_S = 0.05
_LAST_BYTES_S = 0.3  # for the end of the last reply to pass the proxy


def drain(application: str, timeout_s: float) -> None:
    """Has every ingress replica refuse new requests, and returns once none has an open one."""
    ingress = serve.get_deployment_handle(INGRESS, application)
    empty: set[str] = set()
    deadline = time.monotonic() + timeout_s
    while len(empty) < _count_ingresses(application) and (left_s := deadline - time.monotonic()) > 0:
        try:
            replica, num_open = ingress.stop_admitting.remote().result(timeout_s=min(left_s, 5))
        except (RayError, RayServeException, TimeoutError):
            num_open = 1  # that replica is busy or has died; the next count tells which
        if num_open:
            time.sleep(_PAUSE_S)
        else:
            empty.add(replica)
    time.sleep(_LAST_BYTES_S)


def drain_all() -> None:
    """Drains each application that holds a Stopline, for up to its own `drain_timeout_s`."""
    for application in filter(_count_ingresses, serve.status().applications):
        ingress = serve.get_deployment_handle(INGRESS, application)
        drain(application, ingress.get_drain_timeout_s.remote().result())


def _count_ingresses(application: str) -> int:
    status = serve.status().applications.get(application)
    if status is None or not any(name.startswith("Engine") for name in status.deployments):
        return 0
    ingress = status.deployments.get(INGRESS)
    return sum(n for state, n in ingress.replica_states.items() if state == "RUNNING") if ingress else 0
