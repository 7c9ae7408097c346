import pytest

from tests.support.cluster import running_cluster


@pytest.fixture(scope="package")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def server(cluster, reciter):
    """The graph on the reciter, with HTTP at `url`, gRPC at `grpc_address`, and a `handle`."""
    return cluster.deploy(reciter)
