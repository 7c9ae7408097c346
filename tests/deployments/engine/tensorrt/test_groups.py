"""Whole groups on the double, through `mpirun` and the launcher."""

import asyncio
import contextlib

import psutil

from tests.support import tensorrt_double
from tests.support.processes import is_alive
from tests.support.reciter import EOS, RUNNER_UP, SCRIPTS
from tests.support.sequences import ids, recite, start_group
from tests.support.waiting import eventually

OAKS = ids(*SCRIPTS["1"][:8])


def processes_of(driver):
    return psutil.Process(driver.engine.pid).children(recursive=True)


async def assert_gone(processes):
    await eventually(lambda: not any(map(is_alive, processes)))


async def test_two_groups_start_together_on_one_host_and_go_though_they_hang(
    install, reciter, tmp_path, monkeypatch
):
    install("1.2.1")
    monkeypatch.setenv(tensorrt_double.FAULT_VARIABLE, str(tmp_path / "fault"))
    monkeypatch.setenv("SLURM_PROCID", "3")  # the launcher would take this for its rank
    settings = {"engine": "tensorrt", "device": "cuda", "stall_timeout_s": 2, "shutdown_timeout_s": 1}
    async with contextlib.AsyncExitStack() as stack:

        async def start():
            driver = await start_group(reciter, **settings)
            stack.push_async_callback(driver.engine.close)
            return driver

        busy, idle = await asyncio.gather(start(), start())
        for driver in (busy, idle):
            assert (await driver.run(recite("1"))).token_ids == OAKS
        processes = processes_of(busy) + processes_of(idle)

        (tmp_path / "fault").write_text("hang")
        busy.submit(recite("1"))
        await busy.until(lambda: busy.breakage)
        assert "no progress" in busy.breakage
        assert idle.breakage is None
    await assert_gone(processes)


async def test_pipeline_stages_on_1_3_steer_from_the_last_and_break_when_one_dies(install, reciter):
    install("1.3.0rc29")
    driver = await start_group(reciter, engine="tensorrt", device="cuda", pipeline_parallel_size=2)
    try:
        assert "1.3.0rc29 on 2 GPU" in driver.engine.description
        answer = await driver.run(recite("1", sampling={"bad_words": ("a bran",), "logprobs": 1}))
        assert answer.token_ids == [*OAKS[:3], *ids(RUNNER_UP), EOS]
        assert answer.logprobs[3].top[0][0] == OAKS[3]

        processes = processes_of(driver)
        ranks = [each for each in processes if "tensorrt_llm.llmapi.mgmn_node" in each.cmdline()]
        next(rank for rank in ranks if rank.environ()["OMPI_COMM_WORLD_RANK"] == "1").kill()
        await driver.until(lambda: driver.breakage)
    finally:
        await driver.engine.close()
    await assert_gone(processes)
