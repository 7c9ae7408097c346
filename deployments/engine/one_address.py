"""Keeps the control channel of `mpirun` and its daemons to one address.

Open MPI 4 and 5 always bind it to every interface: `if_include` only chooses the addresses that they tell
their peers. So they run with a small library preloaded, which narrows the `bind` call.
"""

import logging
import os
import shlex
import subprocess
from pathlib import Path

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


def listening_only_on(address: str, folder: Path) -> dict[str, str]:
    """The variables that do it, with the library built in `folder`. None without a C compiler."""
    library, source = folder / "one_address.so", Path(__file__).with_suffix(".c")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        subprocess.run(
            [*compiler, "-shared", "-fPIC", "-o", library, source], capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        logger.warning("Open MPI listens on every interface. Install gcc to keep it to %s.", address)
        return {}
    preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
    return {"LD_PRELOAD": preloaded, "STOPLINE_MPI_ADDRESS": address}
