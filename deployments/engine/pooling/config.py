"""The pooling backend has no settings of its own. Users know it as part of `engine=pytorch`."""

from typing import Literal

from stopline.deployments.config import EngineConfig
from stopline.deployments.engine.backend import GroupSpec


class PoolingConfig(EngineConfig):
    engine: Literal["pooling"] = "pooling"  # type: ignore[assignment]


PoolingSpec = GroupSpec[PoolingConfig]
