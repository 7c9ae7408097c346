"""What `mpirun` starts as each rank. It prepares the ground, then becomes TensorRT-LLM's launcher."""

import fcntl
import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

from stopline.deployments.engine import worker
from stopline.deployments.engine.tensorrt.config import TensorRTSpec
from stopline.deployments.engine.tensorrt.releases import picks_own_port
from stopline.deployments.errors import StartupError

_LAUNCHER = "trtllm-llmapi-launch"
_ADDRESS_VARIABLE = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"
_LOCK_VARIABLE = "STOPLINE_PORT_LOCK"


def find_launcher(python: str) -> str:
    """Also makes sure that the launcher, which runs `python3`, will get this Python."""
    folder = Path(python).parent
    if not (folder / "python3").exists() or not (folder / "python3").samefile(python):
        raise StartupError(f"TensorRT-LLM runs {folder / 'python3'}, which is not {python}: use a virtualenv")
    launcher = shutil.which(_LAUNCHER, path=folder) or shutil.which(_LAUNCHER)
    if launcher is None:
        raise StartupError(f"{_LAUNCHER} is neither in {folder} nor on the PATH: reinstall TensorRT-LLM")
    return launcher


def _take_port_lock() -> None:
    """The launcher binds its port many seconds after finding it free, so groups on a host take turns."""
    path = Path(tempfile.gettempdir(), f"stopline-{os.getuid()}-port.lock")
    lock = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX)
    os.set_inheritable(lock, True)
    os.environ[_LOCK_VARIABLE] = str(lock)


def release_port_lock() -> None:
    """For the launcher's task: lets the next group start, once this one's port is bound."""
    if _LOCK_VARIABLE not in os.environ:
        return
    address = urlsplit(os.environ[_ADDRESS_VARIABLE])
    while True:
        with socket.socket() as connection:
            if connection.connect_ex((address.hostname, address.port)) == 0:
                break
        time.sleep(0.05)
    fcntl.flock(int(os.environ[_LOCK_VARIABLE]), fcntl.LOCK_UN)


def _become_launcher(spec: TensorRTSpec) -> None:
    launcher = find_launcher(sys.executable)
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0" and picks_own_port(Path(launcher).read_text()):
        _take_port_lock()
    os.environ[_ADDRESS_VARIABLE] = f"ipc://{Path(spec.link_path).with_name('launcher')}"
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    # Some launchers split their arguments at spaces, so these hold no paths.
    os.execv(launcher, [launcher, "python3", "-m", "stopline.deployments.engine.tensorrt"])


def main() -> None:
    spec = worker.read_spec(TensorRTSpec)
    try:
        _become_launcher(spec)
    except StartupError as error:
        worker.report_fatal(spec, str(error))
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
