"""Stops a server from the front to the back.

Serve stops all the stages of an application at once, which fails a request that is between two of them. And
on Ctrl-C or SIGTERM, `serve run` ends the proxy first, which cuts every stream. So the ingress is closed and
emptied before Serve is told anything.
"""

import signal
import sys
import threading
import time
from types import FrameType

import psutil
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

INGRESS = "Ingress"
_NUDGE = signal.SIGURG  # which nothing else here uses
_PAUSE_S = 0.05
_LAST_BYTES_S = 0.3  # for the end of the last reply to pass the proxy


def drain(application: str, timeout_s: float) -> None:
    """Has every ingress replica refuse new requests, and returns once none has an open one."""
    ingress = serve.get_deployment_handle(INGRESS, application)
    empty: set[str] = set()
    deadline = time.monotonic() + timeout_s
    while len(empty) < _count_ingresses(application) and (left_s := deadline - time.monotonic()) > 0:
        try:
            replica, num_open = ingress.close_door.remote().result(timeout_s=min(left_s, 5))
        except (RayError, RayServeException, TimeoutError):
            num_open = 1  # that replica is busy or has died; the next count tells which
        if num_open:
            time.sleep(_PAUSE_S)
        else:
            empty.add(replica)
    time.sleep(_LAST_BYTES_S)


def guard_serve_run(timeout_s: float) -> None:
    """In the process of the `serve run` command, drains before that shuts down."""
    if signal.getsignal(_NUDGE) is not signal.SIG_DFL:
        return  # `--reload` builds again

    def on_stop(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.default_int_handler)
        # A handler interrupts the main thread anywhere, maybe inside Ray, so it cannot call Ray itself.
        threading.Thread(target=drain_then_interrupt, args=[number], daemon=True).start()

    def drain_then_interrupt(number: int) -> None:
        try:
            applications = serve.status().applications if ray.is_initialized() else {}
            for application in filter(_count_ingresses, applications):
                print("Letting open requests finish. Ctrl-C again stops at once.", file=sys.stderr)
                drain(application, timeout_s)
        finally:
            _signal_main_thread(number)

    def take_sigterm_back() -> None:
        """Ray takes it as it starts. On a cluster that is not ours, it leaves the application running."""
        while not ray.is_initialized():
            time.sleep(_PAUSE_S)
        if any(child.name() == "raylet" for child in psutil.Process().children()):
            _signal_main_thread(_NUDGE)  # since no other thread may set a handler

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a script's background job ignores it
        signal.signal(signal.SIGINT, on_stop)
    signal.signal(_NUDGE, lambda *_: signal.signal(signal.SIGTERM, on_stop))
    threading.Thread(target=take_sigterm_back, daemon=True).start()


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _count_ingresses(application: str) -> int:
    status = serve.status().applications.get(application)
    if status is None or not any(name.startswith("Engine") for name in status.deployments):
        return 0
    ingress = status.deployments.get(INGRESS)
    return sum(n for state, n in ingress.replica_states.items() if state == "RUNNING") if ingress else 0
