"""Two machines on one: network namespaces with their own host names, joined by a veth pair."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.waiting import wait_for

_NEW_HOST = ["unshare", "--net", "--uts"]


def why_unavailable():
    if missing := [
        tool for tool in ("unshare", "nsenter", "ip", "hostname", "curl") if not shutil.which(tool)
    ]:
        return f"needs {', '.join(missing)}"
    probe = subprocess.run([*_NEW_HOST, "ip", "link", "add", "type", "veth"], capture_output=True, text=True)
    return f"cannot make network namespaces: {probe.stderr.strip()}" if probe.returncode else None


class Host:
    def __init__(self, name, address, environment):
        self.address = address
        self._environment = {**os.environ, **environment}
        self._environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._holder = subprocess.Popen([*_NEW_HOST, "sleep", "3600"])
        self.pid = self._holder.pid
        wait_for(lambda: psutil.Process(self.pid).name() == "sleep", what="the namespaces")
        self._network = _network_of(self.pid)
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")

    def start(self, *command, **options):
        entering = ["nsenter", "--target", str(self.pid), "--net", "--uts"]
        return subprocess.Popen([*entering, *command], env=self._environment, text=True, **options)

    def run(self, *command):
        assert self.start(*command).wait() == 0, command

    def processes(self):
        """All were started here, since nothing else knows of this namespace."""
        return [process for process in psutil.process_iter() if _network_of(process.pid) == self._network]

    def close(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._holder.wait()


def _network_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None


@contextlib.contextmanager
def two_hosts(environment):
    """Neither can reach anything but the other, over its device `wire`."""
    with (
        contextlib.closing(Host("head", "10.213.0.1", environment)) as head,
        contextlib.closing(Host("worker", "10.213.0.2", environment)) as worker,
    ):
        head.run(*f"ip link add name wire type veth peer name wire netns {worker.pid}".split())
        for host in (head, worker):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "wire")
            host.run("ip", "link", "set", "wire", "up")
        yield head, worker
