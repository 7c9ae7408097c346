"""The one mapping from what went wrong to an HTTP status. Each API gives it its own shape."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from starlette.exceptions import HTTPException

from stopline.app.store.errors import STORE_UNAVAILABLE
from stopline.deployments.messages import FailureKind
from stopline.deployments.messages.errors import ServingError

logger = logging.getLogger("ray.serve")

STATUSES: dict[FailureKind, int] = {
    "invalid": 400,
    "missing": 404,
    "overloaded": 429,
    "internal": 500,
    "unavailable": 503,
}
RETRY_AFTER_S = 1

# For a caller that may not see every model. The cause of a failure can name one, such as an adapter's base.
HIDES_CAUSES = ContextVar("hides_causes", default=False)


class HttpError(Exception):
    """Raise it, or a `ServingError`, from any route: the reply is in the shape of the route's API."""

    def __init__(
        self,
        status: int,
        message: str,
        field: str | None = None,
        *,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.field = field
        self.code = code
        self.headers = dict(headers or {})
        if status in (429, 503):
            self.headers.setdefault("Retry-After", str(RETRY_AFTER_S))


ErrorShape = Callable[[HttpError], dict[str, Any]]


def to_http_error(error: Exception, request_id: str) -> HttpError:
    """A cause that the client may not see goes to the log, and the client learns only where to look."""
    failure = _translate(error, request_id)
    if failure.status not in (500, 503) or not HIDES_CAUSES.get() or failure.code == STORE_UNAVAILABLE:
        return failure
    logger.warning("request %s: %s", request_id, failure.message)
    message = f"the model cannot answer; see the server's log for request {request_id}"
    return HttpError(failure.status, message, failure.field, code=failure.code)


def _translate(error: Exception, request_id: str) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, ServingError):
        failure = error.failure
        return HttpError(STATUSES[failure.kind], failure.message, failure.field, code=failure.code)
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail, headers=error.headers)
    logger.error("request %s failed", request_id, exc_info=error)
    return HttpError(500, f"internal error; see the server's log for request {request_id}")
