import pytest

from tests.support.triton import HttpClient, grpc_client


@pytest.fixture(scope="module")
async def shared_service(reciter):
    from tests.support.local import local_service

    with local_service(reciter) as service:
        yield service


@pytest.fixture
def served(request):
    """A test that asks for `service`, to change or inspect it, has its own. The others share one."""
    return request.getfixturevalue("service" if "service" in request.fixturenames else "shared_service")


@pytest.fixture
async def http(served):
    async with HttpClient(served) as client:
        yield client


@pytest.fixture
async def rpc(served):
    async with grpc_client(served) as client:
        yield client


@pytest.fixture
def configure(service):
    """Changes settings that only the Triton API reads."""

    def change(**settings):
        service.settings = service.settings.model_copy(update=settings)
        return HttpClient(service)

    return change
