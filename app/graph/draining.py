"""Stops a server from the front to the back.

Serve stops all the stages of an application at once, which fails a request that is between two of them. And
on Ctrl-C or SIGTERM, `serve run` ends the proxy first, which cuts every stream. So the ingress is closed and
emptied before Serve is told anything.
"""

import contextlib
import math
import time

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

_INGRESS = "Ingress"
_PAUSE_S = 0.05
_ANSWER_WAIT_S = 5
_LAST_BYTES_S = 0.3  # for the end of the last reply to pass the proxy


def drain() -> None:
    """Empties each application that holds a Stopline, for up to its own `drain_timeout_s`."""
    for application in filter(_count_ingresses, serve.status().applications):
        _empty(application)
    time.sleep(_LAST_BYTES_S)


def _empty(application: str) -> None:
    """Has every ingress replica refuse new requests, and returns once none has an open one."""
    ingress = serve.get_deployment_handle(_INGRESS, application)
    num_replicas, empty = 0, set[str]()
    started_at, timeout_s = time.monotonic(), math.inf
    while time.monotonic() - started_at < timeout_s:
        if (count := _count_ingresses(application)) != num_replicas:
            num_replicas, empty = count, set()  # one that was found empty may have gone
        if len(empty) >= num_replicas:
            return
        # After an error that replica is busy or has died, and the next count tells which.
        with contextlib.suppress(RayError, RayServeException, TimeoutError):
            replica, num_open, timeout_s = ingress.stop_admitting.remote().result(timeout_s=_ANSWER_WAIT_S)
            if not num_open and replica not in empty:
                empty.add(replica)
                continue
        time.sleep(_PAUSE_S)


def _count_ingresses(application: str) -> int:
    """One that is being scaled down or replaced takes no call, and counts until its requests have ended."""
    status = serve.status().applications.get(application)
    if status is None or not any(name.startswith("Engine") for name in status.deployments):
        return 0
    states = status.deployments[_INGRESS].replica_states if _INGRESS in status.deployments else {}
    return sum(count for state, count in states.items() if state in ("RUNNING", "STOPPING"))
