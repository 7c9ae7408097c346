"""A client that hangs up must free its place in the engine. Only the server's metrics can show that."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from stopline.app.cli.check.client import COMPLETIONS, Client, FailedError, SkippedError, StatusError
from stopline.app.cli.check.sample import Sample

_WAIT_S = 30  # Ray reports metrics every 10 s


class _Counts(NamedTuple):
    in_engine: float
    cancelled: float


async def cancellation(sample: Sample) -> str:
    client = sample.client
    try:
        before = await _wait_for(client, lambda now: not now.in_engine)
    except StatusError as error:
        raise SkippedError(f"it takes the metrics, but {error}") from None
    if before is None:
        raise SkippedError("the server has other requests")
    response = await client.open(COMPLETIONS, sample.body(max_tokens=None, stream=True))
    reading = asyncio.create_task(response.read())
    try:
        if not await _wait_for(client, lambda now: now.in_engine > 0 or reading.done()) or reading.done():
            raise SkippedError("the metrics did not show the request while it ran")
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)
        response.close()
    left_at = time.monotonic()
    if not await _wait_for(client, lambda now: not now.in_engine and now.cancelled > before.cancelled):
        raise FailedError(f"the request was not cancelled within {_WAIT_S} s of its client's leaving")
    return f"the metrics showed its place free after {time.monotonic() - left_at:.1f} s"


async def _wait_for(client: Client, condition: Callable[[_Counts], bool]) -> _Counts | None:
    deadline = time.monotonic() + _WAIT_S
    while not condition(counts := await _read_counts(client)):
        if time.monotonic() > deadline:
            return None
        await asyncio.sleep(0.25)
    return counts


async def _read_counts(client: Client) -> _Counts:
    text = await (await client.open("/metrics")).text()
    values = [each for family in text_string_to_metric_families(text) for each in family.samples]
    gauges = ("stopline_running_sequences", "stopline_waiting_sequences")
    finishes = [each for each in values if each.name == "stopline_finishes_total"]
    return _Counts(
        sum(each.value for each in values if each.name in gauges),
        sum(each.value for each in finishes if each.labels.get("reason") == "cancelled"),
    )
