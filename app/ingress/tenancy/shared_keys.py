"""Lets an ingress replica start while the keys file is wrong, with the keys that the others still accept."""

import asyncio
import contextlib

from stopline.app.api.http.keys import Keys, read_operator_key
from stopline.deployments.messages.errors import ServingError, StartupError
from stopline.deployments.observability.metrics import BAD_KEYS_FILE, Meter
from stopline.deployments.serving.coordinator import call_coordinator

_WATCH_EVERY_S = 2.0


async def load_keys(file: str | None) -> Keys:
    """Raises `StartupError` if the file is wrong and no replica has read it right."""
    operator_key = read_operator_key()
    try:
        return Keys(operator_key, file)
    except StartupError:
        with contextlib.suppress(ServingError):
            return Keys(operator_key, file, await call_coordinator("get_keys", file) if file else None)
        raise


async def watch_keys(keys: Keys, file: str, meter: Meter) -> None:
    """Gives the coordinator each good version of the file, and shows a wrong one even on an idle replica."""
    shared = None
    while True:
        is_good = await asyncio.to_thread(keys.refresh)
        meter.record(BAD_KEYS_FILE, int(not is_good))
        if is_good and (named := keys.last_good) is not shared:
            with contextlib.suppress(ServingError):
                await call_coordinator("put_keys", file, named)
                shared = named
        await asyncio.sleep(_WATCH_EVERY_S)
