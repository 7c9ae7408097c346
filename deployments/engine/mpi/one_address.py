"""Keeps the control channel of `mpirun` and its daemons to one address.

Open MPI 4 and 5 always bind it to every interface: `if_include` only chooses the addresses that they tell
their peers. So they run with a small library preloaded, which narrows the `bind` call.
"""

import os
import shlex
import subprocess
from pathlib import Path

from stopline.deployments.messages.errors import StartupError

LOOPBACK = "127.0.0.1"
_SOURCE = str(Path(__file__).with_suffix(".c"))
_WHY = "to keep Open MPI from listening on every interface, a group of several ranks needs"


class CompilerError(StartupError):
    """The library cannot be built or loaded."""


def listening_only_on(address: str, folder: Path) -> dict[str, str]:
    """The variables that do it, with the library built in `folder`. Raises `CompilerError`."""
    library = folder / "one_address.so"
    # `CC=false` only turns the CPU kernels off.
    if not any(_compile(compiler, library) for compiler in (os.environ.get("CC") or "cc", "cc")):
        raise CompilerError(f"{_WHY} a C compiler: install gcc (apt install gcc), or set CC")
    # The loader skips a library that it cannot run, with only a line on stderr.
    if subprocess.run(["/bin/sh", "-c", ""], env={"LD_PRELOAD": str(library)}, capture_output=True).stderr:
        raise CompilerError(f"{_WHY} a TMPDIR that may hold programs, with no space or colon in its path")
    preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
    return {"LD_PRELOAD": preloaded, "STOPLINE_MPI_ADDRESS": address}


def _compile(compiler: str, library: Path) -> bool:
    command = [*shlex.split(compiler), "-shared", "-fPIC", "-o", str(library), _SOURCE]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False
