"""Reads a URL's query."""

from starlette.requests import Request

from stopline.deployments.messages.errors import RequestError


def read_number(http: Request, name: str, default: int, allowed: range) -> int:
    text = http.query_params.get(name, str(default))
    if len(text) > 20 or not text.removeprefix("-").isdecimal() or int(text) not in allowed:
        raise RequestError(f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}", name)
    return int(text)
