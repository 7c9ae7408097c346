"""Flex requests are refused before they can cost any other request its place or its tokens."""

from contextlib import AsyncExitStack

import pytest

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.keys import Keys, act_for
from stopline.app.graph.settings import Settings
from stopline.app.ingress.tenancy.tenants import Ledger
from tests.support.local import RecordingMeter


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys").write_text("ann: {key: sk-ann-1, tokens_per_minute: 6000}\nbob: sk-bob-1")
    return Keys(None, str(path))


async def count_admitted(ledger, stack):
    for count in range(1000):
        try:
            await stack.enter_async_context(ledger.admit_flex("model"))
        except HttpError:
            return count
    return None


async def test_they_leave_half_a_minutes_tokens(keys):
    ledger = Ledger(Settings(), RecordingMeter())
    act_for(keys, "ann")
    async with AsyncExitStack() as stack:
        assert await count_admitted(ledger, stack) == 3
    ledger.charge("ann", 3500)
    async with AsyncExitStack() as stack, ledger.admit("model"):
        assert await count_admitted(ledger, stack) == 0


async def test_they_leave_room_for_other_tenants_and_count_as_no_load(keys):
    ledger = Ledger(Settings(max_open_requests=36), RecordingMeter())
    async with AsyncExitStack() as stack:
        act_for(keys, "bob")
        assert await count_admitted(ledger, stack) == 16
        act_for(keys, "ann")
        assert (await count_admitted(ledger, stack), ledger.num_calls) == (2, 0)
