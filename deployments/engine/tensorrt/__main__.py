"""The launcher's task. It runs once, beside rank 0 but outside MPI, and serves the replica."""

import os
import traceback

from stopline.deployments.engine.backend import Backend
from stopline.deployments.engine.mpi import worker
from stopline.deployments.engine.tensorrt.config import TensorRTSpec

# The launcher strips Open MPI's settings from this process, where importing the library starts an MPI of
# one rank. Left to its defaults, that would listen on every interface.
_LONE_MPI = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self", "OMPI_MCA_ess_singleton_isolated": "1"}


def _load(spec: TensorRTSpec) -> Backend:
    # Imported here so that a broken installation is reported like any other failure to start.
    from stopline.deployments.engine.tensorrt.backend import open_backend

    return open_backend(spec)


def main() -> None:
    os.environ.update(_LONE_MPI)
    spec = worker.read_spec(TensorRTSpec)
    status = 1
    try:
        worker.serve(spec, lambda: _load(spec))
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)  # the library's exit handlers wait for ever on a dead engine


if __name__ == "__main__":
    main()
