"""Runs a function in a worker process, which is this module run as a program.

A user's grammar, schema or image can overflow a library's stack or keep it busy for ever, and a thread cannot
be interrupted. A process can crash, run out of time or be killed, and harm nobody. Workers that come to no
harm are used again, and end with the process that started them.
"""

import atexit
import json
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from stopline.deployments.preprocess.workers.cancellation import POLL_S, raise_if_cancelled

_MAX_CPU_S = 5  # for each call
_SLOW_CPU_S, _SLOW_NICENESS = 1, 10  # from then on, a call gives way to everything else
_MAX_MEMORY_BYTES = 2 * 2**30
_STACK_BYTES = 2**20  # well below a usual thread's, so that what passes here is safe in an engine
_MAX_IDLE = 4
_MAX_IDLE_BYTES = 2**28
_PATIENCE_S = 0.1  # about what a start costs: while workers come free more often, waiting is quicker


class TooCostly(ValueError):
    def __init__(self) -> None:
        super().__init__("it is too deeply nested or too costly to compile")


class _WorkerProcess:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._is_slow = False
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self.process = psutil.Popen(
                [sys.executable, "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # libraries quote their input
                env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
                cwd="/",
            )

    def ask(self, call: bytes) -> tuple[str, Any]:
        try:
            self._connection.send_bytes(call)
            start_s = self._cpu_s
            while not self._connection.poll(POLL_S):
                raise_if_cancelled()
                if not self._is_slow and self._cpu_s > start_s + _SLOW_CPU_S:
                    self._is_slow = True
                    with suppress(OSError):
                        os.setpriority(os.PRIO_PGRP, self.process.pid, _SLOW_NICENESS)
            return json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            if (status := self.process.wait() or 0) > 0:  # a signal makes it negative
                raise RuntimeError(f"a worker process ended with the status {status}") from None
            raise TooCostly from None

    @property
    def is_worth_keeping(self) -> bool:
        return not self._is_slow and self.process.memory_info().rss <= _MAX_IDLE_BYTES

    @property
    def _cpu_s(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def end(self) -> None:
        self._connection.close()
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()


class WorkerPool:
    """It grows only while calls are slow, so that a quick one never waits long behind them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[_WorkerProcess] = []
        self._num_busy = 0
        self._taken_at = 0.0
        atexit.register(self._close)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The result comes as JSON. The function's `ValueError` is raised here."""
        call, worker, is_reusable = pickle.dumps((function, arguments)), self._take(), False
        try:
            outcome, value = worker.ask(call)
            is_reusable = worker.is_worth_keeping
        finally:
            self._release(worker, is_reusable)
        if outcome == "refused":
            raise ValueError(value if len(value) <= 300 else f"{value[:150]} ... {value[-150:]}")
        if outcome == "failed":
            raise RuntimeError(f"{function.__name__} failed: {value}")
        return value

    def _take(self) -> _WorkerProcess:
        with self._changed:
            raise_if_cancelled()
            while not self._idle and self._num_busy and time.monotonic() < self._taken_at + _PATIENCE_S:
                self._changed.wait(POLL_S)
                raise_if_cancelled()
            self._idle = [each for each in self._idle if each.process.poll() is None]
            worker = self._idle.pop() if self._idle else _WorkerProcess()
            self._num_busy += 1
            self._taken_at = time.monotonic()
            return worker

    def _release(self, worker: _WorkerProcess, is_reusable: bool) -> None:
        with self._changed:
            self._num_busy -= 1
            self._changed.notify()
            if is_reusable and len(self._idle) < _MAX_IDLE:
                self._idle.append(worker)
                return
        worker.end()

    def _close(self) -> None:
        with self._changed:
            while self._idle:
                self._idle.pop().end()


run_in_worker = WorkerPool().run


def _answer(call: bytes) -> tuple[str, Any]:
    try:
        function, arguments = pickle.loads(call)
        signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_S)  # its signal ends the process
        return "done", function(*arguments)
    except (RecursionError, MemoryError):
        os.abort()
    except ValueError as error:
        return "refused", str(error)
    except BaseException:  # a panic in Rust is no `Exception`
        return "failed", traceback.format_exc()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve() -> None:
    with Connection(sys.stdin.fileno()) as connection:
        while True:  # until the other end closes
            connection.send_bytes(json.dumps(_answer(connection.recv_bytes())).encode())


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.setpgid(0, 0)  # so that Ctrl-C passes it by, and one priority holds for all its threads
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_serve).result()


if __name__ == "__main__":
    _main()
