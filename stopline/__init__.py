"""Stopline's public names. Everything below this module is internal.

The code lives in the folders `app/` and `deployments/`. This package links to them, and a wheel holds them
in place of the links, so it is always imported as `stopline.app` and `stopline.deployments`. That leaves the
two common names free for your own project.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stopline.deployments.messages.errors import StartupError
from stopline.deployments.serving.autoscaling import scale_by_load
from stopline.deployments.stop import Criterion, Piece, Stop

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = [
    "Criterion",
    "Piece",
    "StartupError",
    "Stop",
    "add_triton_servicer",
    "build",
    "proxy_middleware",
    "scale_by_load",
]


def build(args: Mapping[str, Any]) -> "Application":
    """The Serve application. `args` holds the settings, as strings or as values."""
    from stopline.app.graph import application  # Ray is slow to import, and the ranks may not have it

    return application.build(args)


def add_triton_servicer(servicer: Any, server: Any) -> None:
    """Name this in Serve's `grpc_servicer_functions` to serve Triton's gRPC protocol on HTTP's host."""
    from stopline.app.api.triton.grpc.servicer import add_servicer
    from stopline.deployments.serving import ray_compat

    add_servicer(servicer, server)
    ray_compat.follow_http_host(server)


def proxy_middleware() -> list[Any]:
    """Name this in `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH`: a cheap way from the proxy to the ingress."""
    from stopline.app.api.http import request_ids
    from stopline.deployments.serving import relay

    return [*relay.middleware(), *request_ids.proxy_middleware()]  # the last sees a request first


if sys.argv[1:2] == ["run"] and Path(sys.argv[0]).name == "serve":
    from stopline.app.cli import serve_run

    serve_run.install()
