"""The OpenAPI document, made from the routes and their request types."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute, Route

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

_RESPONSES = {
    "200": {"description": "The reply, or its server-sent events if the request asks for a stream."},
    "default": {"description": "An error, in the shape of the route's API."},
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def takes(kind: type[BaseModel]) -> Callable[[Endpoint], Endpoint]:
    """Declares an endpoint's JSON body."""

    def mark(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["body_type"] = kind
        return endpoint

    return mark


def describe(routes: Sequence[BaseRoute], needs_key: Callable[[str], bool]) -> dict[str, Any]:
    """An endpoint's summary is the first line of its docstring."""
    listed = [route for route in routes if isinstance(route, Route) and route.include_in_schema]
    kinds = [getattr(route.endpoint, "body_type", None) for route in listed]
    references, definitions = models_json_schema(
        [(kind, "validation") for kind in kinds if kind], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route, kind in zip(listed, kinds, strict=True):
        operation: dict[str, Any] = {
            "summary": (inspect.getdoc(route.endpoint) or route.name).splitlines()[0],
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in route.param_convertors
            ],
            "security": [{name: []} for name in _KEY_SCHEMES] if needs_key(route.path) else [],
            "responses": _RESPONSES,
        }
        if kind:
            content = {"application/json": {"schema": references[kind, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        for method in sorted((route.methods or set()) - {"HEAD"}):
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stopline", "version": server_version()},
        "paths": paths,
        "components": {"schemas": definitions.get("$defs", {}), "securitySchemes": _KEY_SCHEMES},
    }


@cache
def server_version() -> str:
    try:
        return version("stopline")
    except PackageNotFoundError:  # run from a checkout
        return "unknown"
