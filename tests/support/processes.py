"""Finds an engine group's processes and files, to hurt them and to see them go."""

import contextlib
import json
from pathlib import Path

import psutil

from stopline.deployments.engine.mpi.worker import SPEC_VARIABLE


class GroupProcesses:
    """A snapshot of the group that `owner` started."""

    def __init__(self, owner: psutil.Process):
        [self.mpirun] = [child for child in owner.children() if SPEC_VARIABLE in _environment(child)]
        self.all = [self.mpirun, *self.mpirun.children(recursive=True)]
        self.ranks = {
            int(rank): child
            for child in self.mpirun.children()
            if (rank := _environment(child).get("OMPI_COMM_WORLD_RANK"))
        }
        self.folder = Path(json.loads(self.mpirun.environ()[SPEC_VARIABLE])["link_path"]).parent

    def is_gone(self):
        return not self.folder.exists() and not any(map(is_alive, self.all))


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _environment(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.environ()
    return {}
