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


@pytest.fixture(scope="session")
def postgresql():
    from tests.support.postgresql import INITDB, running_postgresql

    if INITDB is None:
        pytest.skip("PostgreSQL is not installed")
    with running_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_settings(request, tmp_path):
    """Those of an empty store, in each kind of database."""
    if request.param == "sqlite":
        return {"store_url": f"sqlite:///{tmp_path}/data/store.db"}
    url = request.getfixturevalue("postgresql").new_database()
    return {"store_url": url, "store_files_url": str(tmp_path / "data/files")}
