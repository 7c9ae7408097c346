import contextlib

import pytest

from tests.support.local_stage import LocalStage


@pytest.fixture
async def stage():
    with contextlib.closing(LocalStage("Echo")) as stage:
        yield stage
