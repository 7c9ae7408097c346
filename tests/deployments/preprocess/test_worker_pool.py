import asyncio
import os
import signal
import time

import psutil
import pytest

from stopline.deployments.messages import QueueKey
from stopline.deployments.preprocess.schemas.validate import find_violation
from stopline.deployments.preprocess.workers.processes import TooCostly, run_in_worker
from stopline.deployments.preprocess.workers.threads import FairThreadPool
from tests.support.waiting import eventually


def test_checks_and_refusals_start_no_process():
    worker = run_in_worker(os.getpid)
    assert "non-unique" in run_in_worker(find_violation, {"uniqueItems": True}, "[1, 1]")
    with pytest.raises(ValueError, match="invalid literal"):
        run_in_worker(int, "x")
    with pytest.raises(RuntimeError, match="TypeError"):
        run_in_worker(len, 1)
    assert run_in_worker(os.getpid) == worker != os.getpid()


def test_each_call_has_its_own_time_and_running_out_harms_no_other():
    run_in_worker(signal.setitimer, signal.ITIMER_PROF, 1)
    assert run_in_worker(signal.getitimer, signal.ITIMER_PROF)[0] > 4
    with pytest.raises(TooCostly):
        run_in_worker(signal.raise_signal, signal.SIGPROF)
    assert run_in_worker(abs, -1) == 1


def test_a_worker_that_died_while_idle_is_passed_over():
    worker = psutil.Process(run_in_worker(os.getpid))
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert run_in_worker(abs, -1) == 1


async def test_a_slow_call_holds_up_no_other_and_ends_with_its_caller():
    threads, worker = FairThreadPool("test"), psutil.Process(run_in_worker(os.getpid))
    slow = asyncio.create_task(threads.run(QueueKey(), run_in_worker, time.sleep, 60))
    while await threads.run(QueueKey(), run_in_worker, os.getpid) == worker.pid:
        pass
    slow.cancel()
    await eventually(lambda: not worker.is_running())
