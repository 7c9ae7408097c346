"""The TensorRT-LLM backend's `Launcher`."""

import json
import os
import subprocess

from stopline.deployments.config import EngineConfig, ModelConfig
from stopline.deployments.engine.mpirun import rank_environment, rank_python
from stopline.deployments.engine.tensorrt.arguments import check_settings
from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.engine.tensorrt.rank import find_launcher
from stopline.deployments.engine.tensorrt.releases import Release, find_release
from stopline.deployments.errors import StartupError
from stopline.deployments.messages import ModelInfo
from stopline.deployments.model.files import fingerprint_files, fingerprint_weights, locate

_PROBE_TIMEOUT_S = 30
_OUR_PACKAGES = ("huggingface_hub", "llguidance", "msgspec", "psutil", "pydantic")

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
    find_launcher(rank_python(engine))
    check_settings(engine, release, info.max_seq_len)


def fetch_weights(model: ModelConfig, engine: TensorRTConfig) -> str:
    prebuilt = engine.prebuilt_folder  # has the weights inside it
    folder = locate(model, weights=prebuilt is None)
    files = fingerprint_files(sorted(prebuilt.glob("*.engine"))) if prebuilt else fingerprint_weights(folder)
    return f"{files}/{engine.dtype}"


def command(python: str, engine: TensorRTConfig) -> list[str]:
    return [python, "-m", "stopline.deployments.engine.tensorrt.rank"]


def environment(engine: TensorRTConfig) -> dict[str, str]:
    # From 1.3, the library reports its use to NVIDIA unless it is told not to.
    return {"TRTLLM_NO_USAGE_STATS": os.environ.get("TRTLLM_NO_USAGE_STATS", "1")}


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
        raise StartupError(
            f"cannot list the packages of {python}: set rank_python to a working Python"
        ) from None
    if versions["tensorrt_llm"] is None:
        raise StartupError(
            f"TensorRT-LLM is not installed for {python}: pip install '.[tensorrt]', or set engine=pytorch"
        )
    if missing := [name for name in _OUR_PACKAGES if versions[name] is None]:
        raise StartupError(f"the ranks need more packages: {python} -m pip install {' '.join(missing)}")
    if not has_stopline:
        raise StartupError(f"the ranks need Stopline too: {python} -m pip install --no-deps .")
    return find_release(versions["tensorrt_llm"])
