"""The versions of what decides the server's answers and speed. Nothing is imported to learn them."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

_LIBRARIES = (
    *("ray", "torch", "tensorrt_llm", "triton", "mpi4py"),
    *("transformers", "tokenizers", "safetensors", "llguidance", "grpcio"),
)


@cache
def library_versions() -> dict[str, str]:
    """Of those that are installed."""
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
