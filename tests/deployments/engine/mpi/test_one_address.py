"""Where a real `mpirun` listens, on hosts that have an interface besides loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from stopline.deployments.engine.mpi.mpirun import build_call
from stopline.deployments.messages.config import EngineConfig
from stopline.deployments.messages.errors import StartupError
from tests.support import namespaces

# Each rank says where its launcher listens, which is `mpirun` or its daemon.
RANK = """
import os, psutil
sockets = [each for each in psutil.Process(os.getppid()).net_connections() if each.status == "LISTEN"]
addresses = sorted({each.laddr.ip.removeprefix("::ffff:") for each in sockets})
os.write(1, f"{os.environ['OMPI_COMM_WORLD_RANK']} {addresses} {os.environ['LD_PRELOAD']!r}\\n".encode())
"""
OWNER = """
import asyncio, os, sys, tempfile
from pathlib import Path
from stopline.deployments.messages.config import EngineConfig
from stopline.deployments.engine.mpi import mpirun
from stopline.deployments.engine.mpi.daemons import DaemonRelay

program, rank, worker_pid, *addresses = sys.argv[1:]
mpirun.find_mpirun = lambda _: program
DAEMON = "import sys; from stopline.deployments.engine.mpi.daemons import Daemon; Daemon().run(*sys.argv[1:])"

async def run(*command, **options):
    return await (await asyncio.create_subprocess_exec(*command, **options)).wait()

def run_daemon(*call):
    return run("nsenter", "--target", worker_pid, "--net", "--uts", sys.executable, "-c", DAEMON, *call)

async def main():
    async with DaemonRelay({addresses[1]: run_daemon}).listening() as agent:
        for hosts in (None, mpirun.Hosts(addresses, agent)):
            engine = EngineConfig(tensor_parallel_size=2 if hosts else 1, ranks_per_node=1)
            folder = Path(tempfile.mkdtemp())
            command, environment = mpirun.build_call(engine, [sys.executable, "-c", rank], {}, folder, hosts)
            await run(*command, env=environment)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def hosts():
    if reason := namespaces.why_unavailable():
        pytest.skip(reason)
    with namespaces.two_hosts({"LD_PRELOAD": ""}) as pair:
        yield pair


@pytest.mark.parametrize("folder", [Path(sys.executable).parent, Path("/usr/bin")], ids=["own", "system"])
def test_a_group_listens_on_loopback_or_on_its_nodes_addresses(hosts, folder):
    if not (folder / "mpirun").exists():
        pytest.skip(f"no mpirun in {folder}")
    head, worker = hosts
    arguments = [folder / "mpirun", RANK, str(worker.pid), head.address, worker.address]
    owner = head.start(sys.executable, "-c", OWNER, *arguments, stdout=subprocess.PIPE)
    alone, *spread = owner.communicate(timeout=120)[0].splitlines()
    assert alone == "0 ['127.0.0.1'] ''"
    assert sorted(spread) == [f"{rank} {[host.address, '127.0.0.1']} ''" for rank, host in enumerate(hosts)]


LONE_RANK = """
import psutil
from mpi4py import MPI
family = [psutil.Process(), *psutil.Process().children()]
print(MPI.COMM_WORLD.size, [each for process in family for each in process.net_connections()])
"""


@pytest.mark.parametrize(
    ("compiler", "name", "advice"), [("false", "plain", "install gcc"), ("cc", "a b", "TMPDIR")]
)
def test_without_the_library_one_rank_opens_nothing_and_more_are_refused(
    tmp_path, monkeypatch, compiler, name, advice
):
    (tmp_path / "cc").symlink_to(shutil.which(compiler))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CC", raising=False)
    (folder := tmp_path / name).mkdir()
    rank = [sys.executable, "-c", LONE_RANK]
    with pytest.raises(StartupError, match=advice):
        build_call(EngineConfig(tensor_parallel_size=2), rank, {}, folder, None)
    command, environment = build_call(EngineConfig(), rank, {}, folder, None)
    assert subprocess.run(command, env=environment, capture_output=True, text=True).stdout == "1 []\n"
