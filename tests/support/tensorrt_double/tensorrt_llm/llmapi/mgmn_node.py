"""A rank under the launcher."""

import os
from multiprocessing.connection import Listener

from mpi4py import MPI

from .executor import serve
from .llm import launcher_address


def _await_task():
    with Listener(launcher_address()) as listener:
        connection = listener.accept()
    return connection, connection.recv()


world = MPI.COMM_WORLD
if os.environ.get("TLLM_NUMA_AWARE_WORKER_AFFINITY") != "0":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
connection, task = _await_task() if world.rank == 0 else (None, None)
serve(connection, task, world)
