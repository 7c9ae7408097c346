import asyncio

from stopline.deployments.engine.tensorrt.gate import Gate


async def arrive(gate, *kinds):
    tasks = [asyncio.create_task(gate.enter(kind)) for kind in kinds]
    await asyncio.sleep(0)
    return tasks


async def passed(tasks):
    for _ in range(3):
        await asyncio.sleep(0)
    return [task.done() and not task.cancelled() for task in tasks]


async def test_kinds_take_turns_in_order_of_arrival():
    gate = Gate()
    tasks = await arrive(gate, "a", "a", "b", "a")
    assert await passed(tasks) == [True, True, False, False]
    gate.leave()
    assert await passed(tasks) == [True, True, False, False]
    gate.leave()
    assert await passed(tasks) == [True, True, True, False]
    gate.leave()
    assert all(await passed(tasks))


async def test_one_that_gives_up_stops_blocking_those_behind():
    tasks = await arrive(Gate(), "a", "b", "a")
    tasks[1].cancel()
    assert await passed(tasks) == [True, False, True]


async def test_one_that_gives_up_as_it_is_admitted_holds_nothing():
    gate = Gate()
    tasks = await arrive(gate, "a", "b", "a")
    gate.leave()
    tasks[1].cancel()
    assert await passed(tasks) == [True, False, True]
