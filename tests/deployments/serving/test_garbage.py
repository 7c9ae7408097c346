import asyncio
import gc
import weakref

from stopline.deployments.serving import garbage
from tests.support.waiting import eventually


class Cycle:
    def __init__(self):
        self.itself = self


async def test_an_old_cycle_goes_although_nothing_more_is_allocated(monkeypatch):
    monkeypatch.setattr(garbage, "_YOUNG_EVERY_S", 0.001)
    collecting = garbage.start_collecting.__wrapped__()
    try:
        cycle = Cycle()
        gc.collect()
        seen = weakref.ref(cycle)
        del cycle
        await eventually(lambda: seen() is None)
        assert not gc.isenabled()
    finally:
        collecting.cancel()
        await asyncio.wait([collecting])
        gc.unfreeze()
    assert gc.isenabled()
