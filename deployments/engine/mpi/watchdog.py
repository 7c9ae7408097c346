"""Runs a command that cannot outlive its parent: `python watchdog.py [--remove FOLDER] COMMAND...`

Killing `mpirun` leaves its ranks running, and a rank that is stopped, or is a vendor's program, cannot
watch for that itself. So `mpirun` and each rank are started through this script. It becomes the command,
keeping the process id, and leaves behind a watcher. Once the command or its parent is gone, the watcher
removes the folder and kills the command's whole process group.

It runs by path in the ranks' Python, and imports nothing of ours.
"""

import contextlib
import os
import shutil
import signal
import sys
import time

import psutil

POLL_S = 0.25


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _watch(command: psutil.Process, parent: psutil.Process, folder: str | None) -> None:
    for polite in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(polite, signal.SIG_IGN)
    os.closerange(0, 3)  # whoever reads the command's output must see it end
    while is_alive(command) and is_alive(parent):
        time.sleep(POLL_S)
    with contextlib.suppress(psutil.NoSuchProcess):
        command.kill()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main(arguments: list[str]) -> None:
    folder = None
    if arguments[0] == "--remove":
        _, folder, *arguments = arguments
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    command, parent = psutil.Process(), psutil.Process(os.getppid())
    if os.fork() == 0:
        _watch(command, parent, folder)
    os.execvp(arguments[0], arguments)


if __name__ == "__main__":
    main(sys.argv[1:])
