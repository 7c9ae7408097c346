"""The life and death of a real MPI job."""

import asyncio
import contextlib
import signal
import sys

import psutil
import pytest

from stopline.deployments.engine.mpi import group as group_module
from stopline.deployments.engine.mpi.group import EngineGroup
from stopline.deployments.messages import SequenceRequest
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.messages.errors import StartupError
from tests.support import echo_rank
from tests.support.processes import GroupProcesses
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def echo_backend(monkeypatch):
    monkeypatch.setattr(group_module, "get_launcher", lambda _: echo_rank)


@contextlib.asynccontextmanager
async def running(manner="works", tensor_parallel_size=1, **settings):
    """Afterwards nothing of the group may be left."""
    steps, reasons = asyncio.Queue(), asyncio.Queue()
    engine = EngineConfig(tensor_parallel_size=tensor_parallel_size, **settings)
    group = await EngineGroup.start(
        ModelConfig(model=manner), engine, 99, steps.put_nowait, reasons.put_nowait
    )
    processes = GroupProcesses(psutil.Process())
    try:
        yield group, processes, steps, reasons
    finally:
        await group.close()
    await eventually(processes.is_gone)


def echo(*token_ids):
    return SequenceRequest(prompt_ids=list(token_ids), max_tokens=1)


async def test_sequences_go_in_and_steps_come_out_inside_an_outer_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOBID", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "5")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    long_prompt = range(200_000)
    async with running(tensor_parallel_size=2, threads_per_rank=3) as (group, processes, steps, reasons):
        group.submit({1: echo(), 2: echo(*long_prompt)})
        assert (await steps.get()).outputs[0].failure.message == "nothing to echo"
        assert (await steps.get()).outputs[0].token_ids == list(long_prompt)
        assert [rank.environ()["OMP_NUM_THREADS"] for rank in processes.ranks.values()] == ["3", "3"]
    assert reasons.empty()


@pytest.mark.parametrize(
    ("manner", "settings", "message"),
    [
        ("refuses", {}, "^this model will not do$"),
        ("crashes", {}, "mpirun exited with status 3"),
        ("lacks a library", {"tensor_parallel_size": 2}, "after ImportError: libcuda.so.1 is missing$"),
        ("never loads", {"start_timeout_s": 0.1}, "did not load in 0.1 s"),
        ("works", {"rank_python": "/no/such/python"}, "rank_python"),
    ],
)
async def test_a_failed_start_says_why_and_leaves_nothing(manner, settings, message, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(StartupError, match=message):
        async with running(manner, **settings):
            pass
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("victim", ["mpirun", 0, 1])
async def test_the_death_of_any_process_breaks_the_group(victim):
    async with running(tensor_parallel_size=2 if victim == 1 else 1) as (_, processes, _, reasons):
        processes.ranks.get(victim, processes.mpirun).kill()
        assert await reasons.get()
    assert reasons.empty()


async def test_a_backend_that_raises_breaks_the_group_with_its_error():
    async with running("raises") as (group, _, _, reasons):
        group.submit({1: echo(1)})
        assert await reasons.get() == "ZeroDivisionError: in a kernel"


async def test_a_hang_is_caught_although_each_client_gives_up_sooner():
    async with running(stall_timeout_s=0.4) as (group, processes, _, reasons):
        processes.ranks[0].send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.7)
        assert reasons.empty(), "an idle group owes no progress"
        for sequence_id in range(4):
            group.submit({sequence_id: echo(1)})
            await asyncio.sleep(0.3)
            group.abort([sequence_id])
        assert "no progress" in reasons.get_nowait()


async def test_a_group_that_will_not_exit_is_killed():
    async with running("never exits", shutdown_timeout_s=0.2) as (_, processes, _, _):
        assert len(processes.ranks) == 1


OWNER = """
import asyncio
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.engine.mpi import group
from tests.support import echo_rank

async def main():
    group.get_launcher = lambda _: echo_rank
    await group.EngineGroup.start(ModelConfig(), EngineConfig(), 99, print, print)
    print("ready", flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


async def test_not_even_stopped_ranks_outlive_a_killed_owner():
    owner = await asyncio.create_subprocess_exec(sys.executable, "-c", OWNER, stdout=asyncio.subprocess.PIPE)
    try:
        assert await owner.stdout.readline() == b"ready\n"
        processes = GroupProcesses(psutil.Process(owner.pid))
        for process in (processes.mpirun, *processes.ranks.values()):
            process.send_signal(signal.SIGSTOP)
    finally:
        owner.kill()
    await eventually(processes.is_gone)
    await owner.wait()
