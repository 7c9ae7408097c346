"""The backends by name."""

import importlib
from typing import cast

from stopline.deployments.engine.backend import Launcher
from stopline.deployments.engine.pooling.config import PoolingConfig
from stopline.deployments.engine.pytorch.config import PyTorchConfig
from stopline.deployments.engine.simulated.config import SimulatedConfig
from stopline.deployments.engine.tensorrt.config import TensorRTConfig
from stopline.deployments.messages.config import EngineConfig

CONFIGS: dict[str, type[EngineConfig]] = {
    "pytorch": PyTorchConfig,
    "tensorrt": TensorRTConfig,
    "simulated": SimulatedConfig,
    "pooling": PoolingConfig,
}


def get_launcher(engine: str) -> Launcher:
    return cast(Launcher, importlib.import_module(f"stopline.deployments.engine.{engine}.launch"))
