"""Who may use the routes that load files or stop service: an admin, or with no keys this machine's user."""

import ipaddress
import os
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import wraps
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.keys import CALLER
from stopline.app.graph.settings import API_KEY_VARIABLE

# With it, Serve's HAProxy passes on every machine's requests from loopback, and adds no header to say so.
_HAPROXY_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"
_FORWARDING_HEADERS = ("forwarded", "via", "x-real-ip", "x-forwarded-", "x-envoy-", "cf-connecting-ip")


def admin_route(
    path: str, endpoint: Callable[[Request], Awaitable[Response]], methods: Collection[str] = ("POST",)
) -> Route:
    """A route that refuses others before it reads their bodies."""

    @wraps(endpoint)
    async def guarded(request: Request) -> Response:
        require_admin(path, find_peer(request))
        return await endpoint(request)

    return Route(path, guarded, methods=list(methods))


def find_peer(request: Request) -> str | None:
    return request.client.host if request.client else None


def require_admin(action: str, peer: str | None) -> None:
    """For the caller in hand, whose IP address is `peer`. Raises a 401 or a 403 that names `action`."""
    caller = CALLER.get()
    if caller.keys.is_needed:
        if not caller.identify().admin:
            raise HttpError(403, f"{action} needs an API key with 'admin: true'")
    elif reason := _find_why_foreign(peer, caller.headers):
        advice = f"to allow it, set {API_KEY_VARIABLE} on the server and send that key"
        raise HttpError(403, f"{action} is only for the server's own machine, and {reason}; {advice}")


def _find_why_foreign(peer: str | None, headers: Mapping[str, str]) -> str | None:
    if os.environ.get(_HAPROXY_VARIABLE) == "1" or any(h.startswith(_FORWARDING_HEADERS) for h in headers):
        return "this request came through a proxy"
    if not (address := _parse_address(peer)) or not address.is_loopback:
        return "this request did not come over loopback"
    # A page whose own name has come to resolve to loopback is of the same origin, but still sends that name.
    if (host := headers.get("host")) is not None and not _names_this_machine(host):
        return "this request's Host is not localhost or a loopback address"
    is_own_origin = headers.get("origin") in (None, f"http://{host}", f"https://{host}")
    if not is_own_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return "this request came from another site's web page"
    return None


def _names_this_machine(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname
    except ValueError:
        return False
    address = _parse_address(name)  # TRL's client connects to 0.0.0.0
    return address.is_loopback or address.is_unspecified if address else name == "localhost"


def _parse_address(text: str | None) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text or "")
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
