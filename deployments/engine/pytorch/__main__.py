"""One rank of a group. Rank 0 serves the replica, and the others follow its steps."""

import gc

from mpi4py import MPI

from stopline.deployments.engine.mpi import worker
from stopline.deployments.engine.pytorch.config import PyTorchSpec
from stopline.deployments.engine.pytorch.host import ModelHost
from stopline.deployments.messages.errors import StartupError


def main() -> None:
    spec = worker.read_spec(PyTorchSpec)
    world = MPI.COMM_WORLD
    gc.freeze()  # what was imported, so that collecting a dropped model is quick
    if world.rank == 0:
        worker.serve(spec, lambda: ModelHost(spec, world))
        return
    try:
        ModelHost(spec, world).follow()
    except StartupError:
        return  # rank 0 has the same error, and reports it
    except Exception as error:
        worker.report_fatal(spec, f"rank {world.rank}: {type(error).__name__}: {error}")
        raise


if __name__ == "__main__":
    main()
