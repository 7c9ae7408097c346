import pytest

from tests.support.triton import HttpClient, grpc_client


@pytest.fixture
async def http(service):
    async with HttpClient(service) as client:
        yield client


@pytest.fixture
async def rpc(service):
    async with grpc_client(service) as client:
        yield client


@pytest.fixture
def configure(service):
    """Changes settings that only the Triton API reads."""

    def change(**settings):
        service.settings = service.settings.model_copy(update=settings)
        return HttpClient(service)

    return change
