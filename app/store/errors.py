"""What the store can refuse with. Each reaches a client with its `code`."""

from stopline.deployments.messages.errors import CONTEXT_OVERFLOW, RequestError, ServingError

STORE_UNAVAILABLE = "store_unavailable"
QUOTA_EXCEEDED = "store_quota_exceeded"
LEASE_LOST = "lease_lost"


def unavailable(reason: str) -> ServingError:
    """Every tenant may read `reason`, so it names no path or host."""
    return ServingError("unavailable", f"the store is unavailable: {reason}", code=STORE_UNAVAILABLE)


def over_quota(quota: int) -> ServingError:
    advice = "delete stored responses or files, or send store: false"
    message = f"this key's share of the store, {quota} bytes (store_quota), is used up: {advice}"
    return ServingError("overloaded", message, code=QUOTA_EXCEEDED)


def lease_lost() -> ServingError:
    return ServingError("unavailable", "this work has ended, or gone to another replica", code=LEASE_LOST)


def turned_off(field: str | None = None, advice: str = "") -> RequestError:
    message = f"{field or 'this'} needs the store, which is off here (store_url=none)"
    return RequestError(f"{message}: {advice}" if advice else message, field)


def not_found(kind: str, name: str, field: str | None = None, code: str | None = None) -> ServingError:
    """The same for another tenant's id as for one that never was."""
    causes = "was deleted or has expired" + ", or was made with store: false" * (kind in ("response", "item"))
    return ServingError("missing", f"there is no {kind} {name[:200]!r}; perhaps it {causes}", field, code)


def unknown_cursor() -> RequestError:
    return RequestError("after is not the id of anything in this list", "after")


def history_too_large(limit: int) -> RequestError:
    message = f"the stored history is larger than a request may be, {limit} bytes (max_body_size)"
    return RequestError(message, "input", CONTEXT_OVERFLOW)
