"""The TensorRT-LLM backend's `Launcher`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from stopline.deployments.engine.mpi.mpirun import rank_environment, rank_python
from stopline.deployments.engine.mpi.worker import FOLDER_VARIABLE
from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.engine.tensorrt.llm.arguments import check_settings
from stopline.deployments.engine.tensorrt.versions import Release
from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import EngineConfig, ModelConfig
from stopline.deployments.messages.errors import StartupError
from stopline.deployments.model.files.locating import locate

_LAUNCHER = "trtllm-llmapi-launch"
_PROBE_TIMEOUT_S = 30
_OUR_PACKAGES = ("huggingface_hub", "llguidance", "msgspec", "psutil", "pydantic", "regex")
# Left alone, the library reports its use to NVIDIA, and moves its ranks off the CPUs that Ray gave them.
_DEFAULTS = {"TRTLLM_NO_USAGE_STATS": "1", "TLLM_NUMA_AWARE_WORKER_AFFINITY": "0"}

# Reads metadata only: importing the package would start MPI, and takes many seconds.
_PROBE = """
import json, sys
from importlib.metadata import distributions
from importlib.util import find_spec
versions = {name: next((each.version for each in distributions(name=name)), None) for name in sys.argv[1:]}
print(json.dumps([versions, find_spec("stopline") is not None]))
"""


def is_available(engine: EngineConfig) -> bool:
    """Whether the ranks' Python has a supported TensorRT-LLM. It says nothing of GPUs."""
    try:
        find_installed_release(engine)
    except StartupError:
        return False
    return True


def check(model: ModelConfig, engine: TensorRTConfig, info: ModelInfo) -> None:
    release = find_installed_release(engine)
    python = Path(rank_python(engine))
    if not (python3 := python.with_name("python3")).exists() or not python3.samefile(python):
        raise StartupError(f"TensorRT-LLM runs {python3}, which is not {python}: use a virtualenv")
    if not (shutil.which(_LAUNCHER, path=python.parent) or shutil.which(_LAUNCHER)):
        raise StartupError(f"{_LAUNCHER} is neither beside {python} nor on the PATH: reinstall TensorRT-LLM")
    if not shutil.which("openssl"):
        raise StartupError(f"{_LAUNCHER} needs openssl, which is not on the PATH: install it")
    check_settings(engine, release, info.max_seq_len)


def fetch_weights(model: ModelConfig, engine: TensorRTConfig) -> None:
    locate(model, weights=engine.prebuilt_folder is None)  # a prebuilt engine has them inside it


def command(python: str, engine: TensorRTConfig) -> list[str]:
    # Groups on one host could race for the launcher's own choice of address. Some split arguments at spaces.
    variables = f'PATH="$0:$PATH" TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR="ipc://${FOLDER_VARIABLE}/launcher"'
    return [
        "sh",
        "-c",
        f"exec env {variables} {_LAUNCHER} python3 -m {__package__}",
        str(Path(python).parent),
    ]


def environment(engine: TensorRTConfig) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}


def find_installed_release(engine: EngineConfig) -> Release:
    python = rank_python(engine)
    try:
        probe = subprocess.run(
            [python, "-c", _PROBE, "tensorrt_llm", *_OUR_PACKAGES],
            env={**os.environ, **rank_environment(engine)},
            capture_output=True,
            check=True,
            timeout=_PROBE_TIMEOUT_S,
        )
        versions, has_stopline = json.loads(probe.stdout)
    except (OSError, ValueError, subprocess.SubprocessError):
        raise StartupError(f"cannot run {python}: set rank_python to a working Python") from None
    if versions["tensorrt_llm"] is None:
        raise StartupError(f"{python} has no TensorRT-LLM: pip install '.[tensorrt]', or set engine=pytorch")
    if missing := [name for name in _OUR_PACKAGES if versions[name] is None]:
        raise StartupError(f"the ranks need more packages: {python} -m pip install {' '.join(missing)}")
    if not has_stopline:
        raise StartupError(f"the ranks need Stopline too: {python} -m pip install --no-deps .")
    return Release(versions["tensorrt_llm"])
