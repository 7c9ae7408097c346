"""Calls a running server's admin routes."""

import json
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from stopline.app.graph.settings import API_KEY_VARIABLE, read_api_key
from stopline.deployments.messages.errors import StartupError

DEFAULT_URL = "http://127.0.0.1:8000"

_MAX_VALUE_LENGTH = 60


class UnreachableError(StartupError):
    """Another try may do better."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """urllib would send the key along."""


def call(url: str, path: str, body: object = None, timeout_s: float | None = 30) -> Any:
    """Raises `StartupError` with the server's reason."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"Content-Type": "application/json"}
    if key := read_api_key():
        headers["Authorization"] = f"Bearer {key}".encode().decode("latin-1")
    try:
        parts = urlsplit(base)
        if parts.scheme not in ("http", "https"):
            raise ValueError("it must begin with http:// or https://")
        # A proxy that the environment names is not the way to this machine.
        proxies: dict[str, str] | None = {} if parts.hostname in ("localhost", "127.0.0.1", "::1") else None
        opener = urllib.request.build_opener(_NoRedirects, urllib.request.ProxyHandler(proxies))
        data = None if body is None else json.dumps(body).encode()
        with opener.open(urllib.request.Request(base + path, data, headers), timeout=timeout_s) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        kind = UnreachableError if error.code >= 500 else StartupError
        raise kind(_read_refusal(base + path, error)) from None
    except json.JSONDecodeError:
        raise StartupError(f"{base} does not answer as a Stopline server does") from None
    except (OSError, HTTPException) as error:
        raise UnreachableError(f"cannot reach {base}: {getattr(error, 'reason', error)}") from None
    except ValueError as error:
        raise StartupError(f"cannot call {url!r}: {error}") from None


def _read_refusal(url: str, error: urllib.error.HTTPError) -> str:
    if error.code == 401:
        return f"the server needs an admin's API key: set {API_KEY_VARIABLE} to one"
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, LookupError, TypeError, OSError):
        return f"{url} answered {error.code}"


def show_value(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def printable(text: object) -> str:
    """Names and reasons come from files, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
