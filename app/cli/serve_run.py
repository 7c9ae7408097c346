"""What Ray's own `serve run` lacks: a Ray that keeps to this machine, a drain, and errors in one line.

The command has no hook for any of these. It calls `ray.init` once it has built the application or read the
config, so that call is wrapped. Importing `stopline` in the command's process installs all this.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import psutil
import ray
import yaml
from pydantic import ByteSize, TypeAdapter

from stopline.app.api.http.request_ids import PROXY_ENVIRONMENT
from stopline.app.cli import internals, local_ray
from stopline.app.graph.draining import drain_all
from stopline.deployments.messages.errors import StartupError


def install() -> None:
    init, show_error = ray.init, sys.excepthook

    @functools.wraps(init)
    def init_for_serve(address: str | None = None, **options: Any) -> Any:
        if internals.would_start_ray(address):
            _keep_ray_on_this_machine(options.get("runtime_env") or {})
        context = init(address, **options)
        _drain_on_signals()
        return context

    def show_line(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, StartupError):
            print(error, file=sys.stderr)
        else:
            show_error(kind, error, trace)

    sys.excepthook = show_line
    if ray.is_initialized():
        _drain_on_signals()
    else:
        ray.init = init_for_serve


def _keep_ray_on_this_machine(runtime_env: dict[str, Any]) -> None:
    os.environ.update({**PROXY_ENVIRONMENT, **_read_grpc_limit(), **os.environ})
    # A job's own hook would replace ours, so ours calls it.
    their_hook = runtime_env.pop("worker_process_setup_hook", None)
    os.environ.update(local_ray.LOCAL_ENVIRONMENT | local_ray.worker_environment(next_hook=their_hook))
    internals.keep_node_on_loopback()


def _read_grpc_limit() -> dict[str, str]:
    """The proxy starts before any application, so it cannot ask one for `max_body_size`."""
    for path in filter(os.path.isfile, sys.argv[2:]):
        with contextlib.suppress(LookupError, TypeError, ValueError):  # the build reports a wrong value
            [application] = yaml.safe_load(Path(path).read_bytes())["applications"]
            size = TypeAdapter(ByteSize).validate_python(application["args"]["max_body_size"])
            return local_ray.grpc_limit(size)
    return {}


def _drain_on_signals() -> None:
    """The command shuts Serve down on Ctrl-C. On SIGTERM it only exits, which ends a Ray that it started."""
    numbers = []
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a script's background job ignores it
        numbers.append(signal.SIGINT)
    if any(child.name() == "raylet" for child in psutil.Process().children()):
        numbers.append(signal.SIGTERM)

    def on_stop(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, signal.default_int_handler)
        # A handler interrupts the main thread anywhere, maybe inside Ray, so it cannot call Ray itself.
        threading.Thread(target=drain_then_interrupt, args=[number], daemon=True).start()

    def drain_then_interrupt(number: int) -> None:
        try:
            print("Letting open requests finish. Ctrl-C again stops at once.", file=sys.stderr)
            drain_all()
        finally:
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    for each in numbers:
        signal.signal(each, on_stop)
