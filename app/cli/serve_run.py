"""What Ray's own `serve run` lacks: a Ray that keeps to this machine, a drain, and errors in one line.

The command has no hook for any of these. It calls `ray.init` once it has built the application or read the
config, so that call is wrapped. Importing `stopline` in the command's process installs all this: an import
path does that by itself, and for a config stopline.pth does.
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

from stopline.app.cli.local_ray import ray_environment
from stopline.app.cli.serve.console import DRAINING
from stopline.app.graph.draining import drain
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.serving import ray_compat


def install() -> None:
    init, show_error = ray.init, sys.excepthook

    @functools.wraps(init)
    def init_for_serve(address: str | None = None, **options: Any) -> Any:
        config = _read_config()
        if config and "host" not in config.get("http_options", {}):
            ray_compat.ignore_config_host()
        if ray_compat.would_start_ray(address):
            # A job's own hook would replace ours, so ours calls it.
            their_hook = (options.get("runtime_env") or {}).pop("worker_process_setup_hook", None)
            os.environ.update(ray_environment(_find_max_body_size(config), next_hook=their_hook))
            ray_compat.keep_node_on_loopback()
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


def _read_config() -> dict[str, Any]:
    """Empty for an import path. By now the command has found every file among its arguments to be YAML."""
    files = (yaml.safe_load(Path(path).read_bytes()) for path in filter(os.path.isfile, sys.argv[2:]))
    return next((each for each in files if isinstance(each, dict) and "applications" in each), {})


def _find_max_body_size(config: dict[str, Any]) -> int | None:
    with contextlib.suppress(LookupError, TypeError, ValueError):  # the build reports a wrong value
        [application] = config["applications"]
        return TypeAdapter(ByteSize).validate_python(application["args"]["max_body_size"])
    return None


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
            print(DRAINING, file=sys.stderr)
            drain()
        finally:
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    for each in numbers:
        signal.signal(each, on_stop)
