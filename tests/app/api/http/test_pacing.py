import asyncio

import pytest

from stopline.app.api.http.pacing import paced
from tests.support.waiting import eventually

EVENTS = [b"%d," % number for number in range(20)]


async def stream(interval_s, then):
    """The writes that reach the server, and whether each promised more."""
    writes = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for event in EVENTS:
            await send({"type": "http.response.body", "body": event, "more_body": True})
        await then(writes)
        await send({"type": "http.response.body", "body": b""})

    async def send(message):
        await asyncio.sleep(0)
        if "body" in message:
            writes.append((message["body"], message.get("more_body", False)))

    await asyncio.gather(paced(app, interval_s)({}, None, send), return_exceptions=True)
    return writes


async def test_the_first_events_and_the_end_never_wait():
    writes = await stream(3600, lambda _: asyncio.sleep(0))
    assert writes == [*((event, True) for event in EVENTS[:4]), (b"".join(EVENTS[4:]), False)]


async def test_held_events_go_out_though_no_other_follows():
    def has_all(writes):
        return b"".join(body for body, _ in writes) == b"".join(EVENTS)

    writes = await stream(0.02, lambda writes: eventually(lambda: has_all(writes), 5))
    assert has_all(writes)
    assert writes[-1] == (b"", False)


@pytest.mark.parametrize("interval_s", [0, 3600])
async def test_a_broken_stream_keeps_its_last_event_and_stays_unfinished(interval_s):
    async def break_off(_):
        raise RuntimeError

    bodies, promises = zip(*await stream(interval_s, break_off), strict=True)
    assert b"".join(bodies) == b"".join(EVENTS)
    assert promises == (True,) * (5 if interval_s else len(EVENTS))
