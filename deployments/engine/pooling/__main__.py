"""The group's one rank."""

from stopline.deployments.engine.mpi import worker
from stopline.deployments.engine.pooling.backend import PoolingBackend
from stopline.deployments.engine.pooling.config import PoolingSpec

if __name__ == "__main__":
    spec = worker.read_spec(PoolingSpec)
    worker.serve(spec, lambda: PoolingBackend(spec))
