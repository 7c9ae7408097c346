import pytest

from tests.support.cluster import running_cluster
from tests.support.reciter import write_babbler


@pytest.fixture(scope="package")
def cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def server(cluster, reciter):
    """The graph on the reciter, with HTTP at `url`, gRPC at `grpc_address`, and a `handle`."""
    return cluster.deploy(reciter)


@pytest.fixture(scope="package")
def babbler(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"))
