import asyncio

from msgspec.structs import replace

from stopline.deployments.fleet.tables.register import SharedState, StateRegister
from stopline.deployments.messages.control import DesiredState, Weights

INITIAL = DesiredState(base="fp", weights=Weights("default", "fp"))


def holder(register):
    async def call(method, *arguments):
        await asyncio.sleep(0)
        return (
            register.release(*arguments) if method == "release_state" else await register.exchange(*arguments)
        )

    return SharedState("model", INITIAL, call)


async def test_changes_made_at_once_all_count_and_end_with_their_last_holder():
    register = StateRegister(warm_up_s=0)
    first, second = holder(register), holder(register)
    await asyncio.gather(
        first.change(lambda state: replace(state, is_paused=True)),
        second.change(lambda state: replace(state, sleep_level=2)),
    )
    await first.close()
    third = holder(register)
    assert await third.refresh() == replace(INITIAL, is_paused=True, sleep_level=2, serial=2)
    await asyncio.gather(second.close(), third.close())
    restarted = holder(register)
    assert await restarted.refresh() == INITIAL
    await restarted.close()


async def test_a_new_coordinator_decides_nothing_before_it_has_heard_the_holders():
    register = StateRegister(warm_up_s=0.1)
    newcomer, survivor = holder(register), holder(register)
    deciding = asyncio.create_task(newcomer.refresh())
    await asyncio.sleep(0)
    survivor.adopt(replace(INITIAL, serial=3))
    await survivor.refresh(is_deciding=False)
    assert (await deciding).serial == 3
    await asyncio.gather(newcomer.close(), survivor.close())
