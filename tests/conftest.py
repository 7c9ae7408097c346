import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from stopline.app.cli.local_ray import LOCAL_ENVIRONMENT
from stopline.deployments.engine.selection import count_local_gpus
from tests.support import site
from tests.support.reciter import write_babbler, write_reciter

STARTS_RAY = ("tests/graph/", "tests/nodes/", "tests/app/cli/test_serve")

os.environ.update(LOCAL_ENVIRONMENT)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *site.__path__]))
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="stopline-data-")  # where the default store goes
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"], ignore_errors=True)
# torch in this process shares the cores with Ray, the ranks and pytest's other workers.
os.environ.setdefault("GOMP_SPINCOUNT", "30000")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TRITON_INTERPRET", "0" if count_local_gpus() else "1")  # read when it is imported

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Downloads the models once, in another process, so that this one and all it starts can stay offline."""
    if os.environ.get("HF_HUB_OFFLINE") != "1":
        command = [sys.executable, "-m", "tests.support.download"]
        subprocess.run(command, cwd=session.config.rootpath, check=True)
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n`, one worker takes all that start Ray, first and in turn. Any other file stays together."""

    def place(item):
        is_in_graph = item.nodeid.startswith("tests/graph/")
        shares_deployment = is_in_graph and "server" in item.fixturenames
        is_slow = item.nodeid.startswith("tests/docs/")  # left to the end, it would keep one worker waiting
        return not item.nodeid.startswith(STARTS_RAY), not is_in_graph, not shares_deployment, not is_slow

    items.sort(key=place)
    for item in items:
        group = "ray" if item.nodeid.startswith(STARTS_RAY) else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """The folder of a tiny model that recites the scripts in `tests.support.reciter`."""
    return write_reciter(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    """The folder of a tiny random model, whose answer depends on its whole context."""
    return write_babbler(tmp_path_factory.mktemp("babbler"))


@pytest.fixture
async def service(reciter):
    """The pipeline in this process, on the reciter."""
    from tests.support.local import local_service

    with local_service(reciter) as service:
        yield service


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """Gives the folder of a tiny model for each family in `tests.support.image_models`."""
    from tests.support.image_models import save_image_model

    return functools.cache(lambda family: save_image_model(family, tmp_path_factory.mktemp(family)))
