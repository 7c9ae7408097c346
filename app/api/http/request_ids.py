"""A client's own request id goes into logs and headers, so it is kept only if it is short and plain."""

import logging
import re

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

is_plain = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}").fullmatch


def proxy_middleware() -> list[Middleware]:
    return [Middleware(_DropOddIds)]


class _DropOddIds:
    """Serve's proxy reads the id first, and fails on one that is not UTF-8. Given none, it makes its own."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = scope.get("headers", ())
        ids = [header for header in headers if header[0] == b"x-request-id"]
        if len(ids) > 1 or (ids and not is_plain(ids[0][1].decode("latin-1"))):
            scope["headers"] = [header for header in headers if header[0] != b"x-request-id"]
        await self._app(scope, receive, send)


def guard_log_prefix(logger: logging.Logger) -> None:
    """Serve puts the id before each line. This covers gRPC's ids, and a proxy without our middleware."""

    def hide_odd_id(record: logging.LogRecord) -> bool:
        if not is_plain(getattr(record, "request_id", "none")):
            record.request_id = "-"
        return True

    for handler in logger.handlers:
        handler.addFilter(hide_odd_id)  # after Serve's own filter, which sets the id
