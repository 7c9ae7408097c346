"""A rank that loads nothing, for tests of the group itself. The model's name tells it how to behave."""

import asyncio
import os
import time

from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.engine.mpi import worker
from stopline.deployments.messages import EngineStats, Output, Step
from stopline.deployments.messages.errors import RequestError, StartupError


def command(python, engine):
    return [python, "-m", "mpi4py", "-m", __name__]


def environment(engine):
    return {}


class Echo:
    """Answers each sequence with its prompt."""

    description = "echo"
    max_seq_len = 512

    def __init__(self, manner):
        if manner == "refuses":
            raise StartupError("this model will not do")
        if manner == "crashes":
            os._exit(3)
        if manner in ("never loads", "lacks a library"):
            time.sleep(600)
        self._manner = manner
        self._outputs = asyncio.Queue()

    def submit(self, sequence_id, request):
        if not request.prompt_ids:
            raise RequestError("nothing to echo")
        self._outputs.put_nowait(Output(sequence_id, request.prompt_ids, finished=True))

    def abort(self, sequence_id):
        pass

    async def step(self):
        output = await self._outputs.get()
        if self._manner == "raises":
            raise ZeroDivisionError("in a kernel")
        return Step([output], EngineStats())

    def close(self):
        if self._manner == "never exits":
            time.sleep(600)


if __name__ == "__main__":
    from mpi4py import MPI

    spec = worker.read_spec(GroupSpec)
    if MPI.COMM_WORLD.rank == 1 and spec.model.model == "lacks a library":
        raise ImportError("libcuda.so.1 is missing")
    if MPI.COMM_WORLD.rank == 0:
        worker.serve(spec, lambda: Echo(spec.model.model))
    finished = MPI.COMM_WORLD.Ibarrier()
    while not finished.Test():
        time.sleep(0.02)
