import threading

import pytest

from stopline.deployments.engine.pytorch.runtime.background import Background


def test_a_jobs_thread_ends_with_it_and_its_error_comes_back():
    with Background(1) as background:
        assert not background.submit(threading.current_thread).result().is_alive()
        with pytest.raises(ValueError, match="base 8"):
            background.submit(int, "9", base=8).result()
