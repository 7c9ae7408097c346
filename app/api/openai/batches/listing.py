"""Ids that rise with time, and the pages of a list."""

import re
import secrets
import time
from typing import Any, NamedTuple

from starlette.requests import Request

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.responses import JsonResponse
from stopline.deployments.messages.errors import RequestError

_ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")


def make_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def not_found(kind: str, name: str, field: str = "id") -> HttpError:
    return HttpError(404, f"{kind} {name[:100]!r} does not exist", field, code="not_found")


class PageQuery(NamedTuple):
    after: str
    limit: int

    @classmethod
    def read(cls, http: Request, default: int, most: int) -> "PageQuery":
        after, limit = http.query_params.get("after", ""), http.query_params.get("limit", str(default))
        if after and not _ID.fullmatch(after):
            raise RequestError("after must be an id from this list", "after")
        if not (limit.isdecimal() and 1 <= float(limit) <= most):
            raise RequestError(f"limit must be from 1 to {most}", "limit")
        return cls(after, int(float(limit)))

    def reply(self, found: list[dict[str, Any]]) -> JsonResponse:
        """Look for one more than `limit`, to learn whether there are more."""
        data = found[: self.limit]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JsonResponse({"object": "list", "data": data, **ends, "has_more": len(found) > self.limit})
