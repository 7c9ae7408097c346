import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from app.local_ray import LOCAL_ENVIRONMENT
from tests.support.reciter import write_reciter

os.environ.update(LOCAL_ENVIRONMENT)
os.environ.setdefault(
    "GOMP_SPINCOUNT", "30000"
)  # torch in this process shares the cores with Ray and the ranks

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Downloads the models once, in another process, so that this one and all it starts can stay offline."""
    subprocess.run([sys.executable, "-m", "tests.support.download"], cwd=session.config.rootpath, check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """The folder of a tiny model that recites the scripts in `tests.support.reciter`."""
    return write_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture
async def service(reciter):
    """The pipeline in this process, on the reciter."""
    from tests.support.local import local_service

    with local_service(reciter) as service:
        yield service
