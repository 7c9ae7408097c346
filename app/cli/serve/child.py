"""A Python process that the command owns, with everything that it starts.

It has a session of its own, so the terminal's Ctrl-C reaches only the command, which decides what it means.
It starts in an empty folder, because Python and Ray put the current one on the import path, and the user's
may hold a module with a library's name.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import psutil

from stopline.deployments.engine.mpi.mpirun import python_path, with_watchdog
from stopline.deployments.engine.mpi.watchdog import is_alive
from stopline.deployments.messages.errors import StartupError

_DEATH_TIMEOUT_S = 10


class Child:
    """Runs a module that calls `run_as_child`. Even if the command is killed, it and `folder` go."""

    def __init__(
        self, module: str, folder: Path, environment: Mapping[str, str], output: IO[str] | int | None
    ) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", module, str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                with_watchdog(sys.executable, command, remove=folder),
                cwd=folder,
                env={
                    **os.environ,
                    **environment,
                    "PYTHONPATH": python_path(),
                    "PYTHONUNBUFFERED": "1",
                    "TMPDIR": str(folder),
                },
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                errors="replace",
            )

    def receive(self, on_wait: Callable[[], None] = lambda: None) -> Any:
        """The child's next message. Raises its `StartupError`, or one of ours if it has died."""
        while not self.pipe.poll(0.2):
            on_wait()
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            raise StartupError(f"the server exited with status {status}; --verbose shows its log") from None
        if isinstance(message, StartupError):
            raise message
        return message

    def kill(self) -> None:
        """Returns once the child and all that it started are gone."""
        left: set[psutil.Process] = set()
        deadline = time.monotonic() + _DEATH_TIMEOUT_S
        while time.monotonic() < deadline and (left := set(filter(is_alive, left | self._find_family()))):
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(0.02)
        self.process.wait()
        self.pipe.close()

    def _find_family(self) -> set[psutil.Process]:
        """The child's session, which keeps its orphans, and descendants that left it, like `mpirun`."""
        session: set[psutil.Process] = set()
        descendants: set[psutil.Process] = set()
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid:
                    session.add(process)
                    if process not in descendants:
                        descendants.update(process.children(recursive=True))
        return session | descendants


def run_as_child(work: Callable[[Connection], None]) -> None:
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    try:
        work(pipe)
    except StartupError as error:
        pipe.send(error)
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        pipe.send(StartupError(f"{reason} (--verbose shows the log)"))
