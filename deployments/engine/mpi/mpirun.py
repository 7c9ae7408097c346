"""How a group's `mpirun` is called: its program, arguments and environment."""

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from stopline.deployments.engine.mpi.one_address import LOOPBACK, CompilerError, listening_only_on
from stopline.deployments.messages.config import EngineConfig
from stopline.deployments.messages.errors import StartupError

_WATCHDOG = str(Path(__file__).with_name("watchdog.py"))
_IMPORT_ROOT = str(Path(__file__).parents[4])

# An outer MPI or Slurm job would have the ranks take themselves for its own.
_FOREIGN_PREFIXES = ("SLURM_", "PMI_", "PMIX_", "OMPI_COMM_", "TLLM_DISABLE_MPI")

# Open MPI 4 would start a daemon for a rank that has no `mpirun`. TensorRT-LLM's launcher reads the rest.
_SINGLETON = {
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_COMM_WORLD_RANK": "0",
    "OMPI_COMM_WORLD_SIZE": "1",
}


@dataclass(frozen=True)
class Hosts:
    """The nodes of a group that spans several."""

    addresses: list[str]  # the replica's own first
    launch_agent: str  # the command that `mpirun` uses in place of ssh


def rank_python(engine: EngineConfig) -> str:
    python = shutil.which(engine.rank_python or sys.executable)
    if python is None:
        raise StartupError(f"rank_python={engine.rank_python!r} is not a program on this machine")
    return str(Path(python).absolute())


def find_mpirun(python: str) -> str:
    """The `mpirun` of the library that mpi4py loads: its own environment's, or else the machine's."""
    mpirun = shutil.which("mpirun", path=Path(python).parent) or shutil.which("mpirun")
    if mpirun is None:
        raise StartupError("no mpirun found: install Open MPI, or Stopline's [mpi] extra")
    return mpirun


def with_watchdog(python: str, command: list[str], remove: Path | None = None) -> list[str]:
    """`command`, such that it cannot outlive its parent. The folder `remove` goes with it."""
    return [python, "-I", _WATCHDOG, *(["--remove", str(remove)] if remove else []), *command]


def rank_environment(engine: EngineConfig) -> dict[str, str]:
    """What the ranks need on every node."""
    threads = engine.threads_per_rank or max(1, _count_cores() // (engine.ranks_per_node or engine.num_ranks))
    return {
        "OMP_NUM_THREADS": str(threads),  # Ray has set it to 1
        "PYTHONPATH": python_path(),
    }


def python_path() -> str:
    """The PYTHONPATH under which another process, in any folder, finds our code and the user's."""
    # A checkout must be named. A site-packages must not: it would shadow another Python's own.
    ours = [] if Path(_IMPORT_ROOT).name in ("site-packages", "dist-packages") else [_IMPORT_ROOT]
    theirs = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join(dict.fromkeys([*ours, *map(os.path.abspath, theirs)]))


def _count_cores() -> int:
    """Physical cores that this process may use. More threads than that only wait for each other."""
    limits = [psutil.cpu_count(logical=False) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if (cgroup := Path("/sys/fs/cgroup/cpu.max")).exists():
        quota, period = cgroup.read_text().split()
        if quota != "max":
            limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def node_environment(folder: Path, address: str) -> dict[str, str]:
    """The environment of `mpirun` or its daemon. Raises `CompilerError`."""
    return {**_inherited_environment(folder), **listening_only_on(address, folder)}


def _inherited_environment(folder: Path) -> dict[str, str]:
    """This process's environment, with Open MPI's files all under `folder`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_PREFIXES)}
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        **inherited,
        **_mca("tmpdir_base", str(folder)),
        "OMPI_MCA_btl_sm_backing_directory": str(folder),
        "OMPI_MCA_btl_vader_backing_directory": str(folder),
    }


def _mca(name: str, value: str) -> dict[str, str]:
    """A runtime parameter under its names in Open MPI 4 and 5."""
    return {f"OMPI_MCA_orte_{name}": value, f"PRTE_MCA_prte_{name}": value}


def _network_environment(hosts: Hosts | None) -> dict[str, str]:
    if hosts is None:
        return {
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "^tcp,openib,ofi,uct,usnic",  # leaves shared memory, which opens no port
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
        }
    return {
        "OMPI_MCA_plm_rsh_agent": hosts.launch_agent,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # only the replica's node has the agent
        "PRTE_MCA_plm_ssh_agent": hosts.launch_agent,
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    }


def build_call(
    engine: EngineConfig, command: list[str], exported: Mapping[str, str], folder: Path, hosts: Hosts | None
) -> tuple[list[str], dict[str, str]]:
    """The arguments and environment that run `command` as each rank, with `exported` set on every node."""
    python = rank_python(engine)
    arguments = [find_mpirun(python), "-n", str(engine.num_ranks), "--oversubscribe", "--bind-to", "none"]
    try:
        inherited = node_environment(folder, LOOPBACK if hosts is None else hosts.addresses[0])
    except CompilerError:
        if engine.num_ranks > 1:
            raise
        # A lone rank can do without `mpirun`, and opens no port.
        alone = {**_network_environment(None), **_inherited_environment(folder), **_SINGLETON, **exported}
        return with_watchdog(sys.executable, command, remove=folder), alone
    if hosts is not None:
        slots = ",".join(f"{address}:{engine.ranks_per_node}" for address in hosts.addresses)
        # A daemon that detached itself would escape its watchdog.
        arguments += ["--host", slots, "--map-by", "slot", "--leave-session-attached"]
    for name in exported:
        arguments += ["-x", name]
    # The ranks' own traffic may use any interface.
    arguments += with_watchdog(python, ["env", f"LD_PRELOAD={os.environ.get('LD_PRELOAD', '')}", *command])
    environment = {**_network_environment(hosts), **inherited, **exported}
    return with_watchdog(sys.executable, arguments, remove=folder), environment
