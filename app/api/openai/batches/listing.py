"""Ids that rise with time, and the pages of a list."""

import re
import secrets
import time
from typing import Any, NamedTuple

from starlette.requests import Request

from stopline.app.api.http.query import read_number
from stopline.app.api.http.responses import JsonResponse
from stopline.app.store.errors import unknown_cursor

_ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")


def make_id(prefix: str) -> str:
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


class PageQuery(NamedTuple):
    after: str
    limit: int

    @classmethod
    def read(cls, http: Request, default: int, most: int) -> "PageQuery":
        after = http.query_params.get("after", "")
        if after and not _ID.fullmatch(after):
            raise unknown_cursor()
        return cls(after, read_number(http, "limit", default, range(1, most + 1)))

    def reply(self, found: list[dict[str, Any]]) -> JsonResponse:
        """Look for one more than `limit`, to learn whether there are more."""
        data = found[: self.limit]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JsonResponse({"object": "list", "data": data, **ends, "has_more": len(found) > self.limit})
