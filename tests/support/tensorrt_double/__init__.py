"""A strict stand-in for TensorRT-LLM, written from its source, which runs the reciter on the CPU.

It rejects what the library would, and has each of its quirks that the backend must cope with. It shows
that the backend fits our reading of the library, and nothing about the library itself.
"""

import os
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent

# With this variable naming a file, the engine does what the file says: "hang", "fail", "slow",
# or "rank 1 cannot load".
FAULT_VARIABLE = "TENSORRT_DOUBLE_FAULT"


def install(folder: Path, version: str) -> dict[str, str]:
    """Makes `folder` an installation of that version, and returns the variables that select it."""
    shutil.copytree(HERE / "tensorrt_llm", folder / "tensorrt_llm", dirs_exist_ok=True)
    metadata = folder / f"tensorrt_llm-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: {version}\n")
    (folder / "tensorrt_llm" / "version.py").write_text(f"__version__ = {version!r}\n")

    launcher = folder / "bin" / "trtllm-llmapi-launch"
    launcher.parent.mkdir()
    shutil.copyfile(HERE / "bin" / launcher.name, launcher)
    launcher.chmod(0o755)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(launcher.parent), os.environ["PATH"]]),
    }


def load():
    """Imports the double into this process, where its engine is a thread. Child processes never see it."""
    sys.path.insert(0, str(HERE))
    try:
        import tensorrt_llm
    finally:
        sys.path.remove(str(HERE))
    return tensorrt_llm
