"""What the store can refuse with. Each reaches a client with its `code`."""

from stopline.deployments.messages.errors import RequestError, ServingError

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


def turned_off(field: str | None = None) -> RequestError:
    return RequestError(f"{field or 'this'} needs the store, which is off here (store_url=none)", field)
