import asyncio

from stopline.app.api.http.errors import HttpError
from stopline.app.api.http.starts import STARTS_A_PASS, StartQueue


async def test_a_flood_holds_up_neither_the_loop_nor_another_tenant():
    queue, order = StartQueue(lambda: 1000 - STARTS_A_PASS), []

    async def start(tenant, number):
        await queue.take_turn(tenant)
        order.append((tenant, number))

    flood = [asyncio.create_task(start("loud", number)) for number in range(1000)]
    one_too_many = asyncio.create_task(start("loud", 1000))
    neighbour = asyncio.create_task(start("quiet", 0))
    await asyncio.sleep(0)
    assert len(order) == STARTS_A_PASS
    assert isinstance(error := one_too_many.exception(), HttpError) and error.status == 429
    for hung_up in flood[500:600]:
        hung_up.cancel()
    await neighbour
    assert len(order) <= 4 * STARTS_A_PASS
    await asyncio.wait(flood)
    assert [number for tenant, number in order if tenant == "loud"] == [*range(500), *range(600, 1000)]
