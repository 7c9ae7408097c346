"""The pooling backend has no settings of its own. Users know it as part of `engine=pytorch`."""

from typing import Literal

from stopline.deployments.engine.backend import GroupSpec
from stopline.deployments.messages.config import EngineConfig


class PoolingConfig(EngineConfig):
    engine: Literal["pooling"] = "pooling"  # type: ignore[assignment]


PoolingSpec = GroupSpec[PoolingConfig]
