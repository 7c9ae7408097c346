import pytest

from tests.support.api import ScriptedService, serving, with_clients


@pytest.fixture(scope="session")
async def api(reciter):
    """Every HTTP API on the reciter, named `reciter`, with `.openai`, `.anthropic` and `.http` clients."""
    from tests.support.local import local_service

    with local_service(reciter, served_model_names="reciter,team/alias") as service:
        async with serving(service) as api, with_clients(api):
            yield api


@pytest.fixture
async def scripted():
    """The same with no model: `.service.script` is the answer, and `.service.requests` what was asked."""
    async with serving(ScriptedService()) as api:
        yield api
