"""Whole groups on the double, through `mpirun` and the launcher."""

import os
import shutil

import psutil
import pytest

from stopline.deployments.messages.errors import StartupError
from tests.support.processes import is_alive
from tests.support.reciter import EOS, RUNNER_UP, SCRIPTS
from tests.support.sequences import ids, recite, start_group
from tests.support.waiting import eventually

OAKS = ids(*SCRIPTS["1"][:8])


def processes_of(driver):
    return psutil.Process(driver.engine.pid).children(recursive=True)


def assert_listens_on_loopback(processes):
    sockets = [each for process in processes for each in process.net_connections("inet")]
    assert {each.laddr.ip for each in sockets} <= {"127.0.0.1"}


async def assert_gone(processes):
    await eventually(lambda: not any(map(is_alive, processes)))


async def test_a_second_rank_that_cannot_load_ends_the_start_with_its_error(install, reciter, fault):
    install("1.2.1")
    fault("rank 1 cannot load")
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(StartupError, match=r"^rank 1 did not start: CUDA out of memory\.$"):
        await start_group(
            reciter, engine="tensorrt", device="cuda", tensor_parallel_size=2, start_timeout_s=200
        )
    await assert_gone(set(psutil.Process().children(recursive=True)) - before)


async def test_a_lone_rank_serves_without_a_c_compiler(install, reciter, tmp_path, monkeypatch):
    install("1.2.1")
    (tmp_path / "cc").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CC", raising=False)
    driver = await start_group(reciter, engine="tensorrt", device="cuda")
    try:
        processes = processes_of(driver)
        assert not {"mpirun", "prterun", "orted", "prte"} & {each.name() for each in processes}
        assert_listens_on_loopback(processes)
        assert (await driver.run(recite("1"))).token_ids == OAKS
    finally:
        await driver.engine.close()
    await assert_gone(processes)


async def test_pipeline_stages_on_1_3_run_the_processor_on_the_last_and_break_when_one_dies(
    install, reciter, monkeypatch
):
    monkeypatch.setenv("SLURM_PROCID", "3")  # the launcher would take this for its rank
    install("1.3.0rc29")
    driver = await start_group(reciter, engine="tensorrt", device="cuda", pipeline_parallel_size=2)
    try:
        assert "1.3.0rc29 on 2 GPU" in driver.engine.description
        answer = await driver.run(recite("1", sampling={"bad_words": ("a bran",), "logprobs": 1}))
        assert answer.token_ids == [*OAKS[:3], *ids(RUNNER_UP), EOS]
        assert answer.logprobs[3].top[0][0] == OAKS[3]

        processes = processes_of(driver)
        assert_listens_on_loopback(processes)
        ranks = [each for each in processes if "tensorrt_llm.llmapi.mgmn_node" in each.cmdline()]
        assert [rank.cpu_affinity() for rank in ranks] == [psutil.Process().cpu_affinity()] * 2
        next(rank for rank in ranks if rank.environ()["OMPI_COMM_WORLD_RANK"] == "1").kill()
        await driver.until(lambda: driver.breakage)
    finally:
        await driver.engine.close()
    await assert_gone(processes)
