"""The settings that only the PyTorch backend has."""

from typing import Literal

from stopline.deployments.config import EngineConfig
from stopline.deployments.engine.backend import GroupSpec


class PyTorchConfig(EngineConfig):
    quantization: Literal["none", "int8", "int4"] = "none"
    """On CPU, `int8` and `int4` trade accuracy for speed and memory."""


PyTorchSpec = GroupSpec[PyTorchConfig]
