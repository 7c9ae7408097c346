"""The settings that only the PyTorch backend has."""

from typing import Literal

from stopline.deployments.config import EngineConfig
from stopline.deployments.engine.backend import GroupSpec


class PyTorchConfig(EngineConfig):
    quantization: Literal["none", "int8"] = "none"
    """On CPU, `int8` trades a little accuracy for speed."""


PyTorchSpec = GroupSpec[PyTorchConfig]
