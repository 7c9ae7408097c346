"""Starts `mpirun`'s daemons on a group's other nodes, without ssh.

    mpirun -> launch_agent.py -> DaemonRelay, in the replica -> Daemon, in an actor on that node -> prted

The ranks there inherit the actor's environment, and with it the GPUs that Ray granted on that node.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing
from pathlib import Path

from stopline.deployments.engine.mpi import mpirun

_AGENT = Path(__file__).with_name("launch_agent.py")


class Daemon:
    def run(self, command: str, address: str) -> int:
        """Runs the shell line that `mpirun` wrote for ssh. It cannot outlive this process."""
        folder = Path(tempfile.mkdtemp(prefix="stopline-"))
        return subprocess.run(
            mpirun.with_watchdog(sys.executable, ["sh", "-c", command], remove=folder),
            env=mpirun.node_environment(folder, address),
            stdin=subprocess.DEVNULL,
            check=False,
        ).returncode


class DaemonRelay:
    def __init__(self, run_on: Mapping[str, Callable[[str, str], Awaitable[int]]]) -> None:
        self._run_on = run_on

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Gives the command that `mpirun` is to use as its launch agent."""
        with tempfile.TemporaryDirectory(prefix="stopline-") as folder:
            path = f"{folder}/agent"
            with closing(await asyncio.start_unix_server(self._relay, path, limit=2**20)):
                yield f"{sys.executable} -I {_AGENT} {path}"

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            host, command = json.loads(await reader.readline())
            writer.write(b"%d\n" % await self._run_on[host](command, host))
