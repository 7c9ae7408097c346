"""The preprocessor on Serve."""

import asyncio

from ray import serve

from stopline.deployments.messages import ModelInfo
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.preprocess.stage import load_stage
from stopline.deployments.serving.failed_load import FailedLoad, fail_load
from stopline.deployments.serving.following import follow_settings
from stopline.deployments.serving.stage import StageReplica


@serve.deployment
class Preprocessor(StageReplica):
    async def __init__(  # type: ignore[misc]
        self,
        model: ModelConfig,
        info: ModelInfo,
        stops: StopConfig,
        limits: Limits,
        name: str,
        is_alone: bool,
        build: str,
    ) -> None:
        super().__init__()
        self._failed: FailedLoad | None = None
        try:
            stage = await asyncio.to_thread(load_stage, model, info, stops, limits)
        except Exception as error:
            self._failed = await fail_load(name, error, is_alone=is_alone)
            await self.refuse(self._failed.failure)
        else:
            self._following = await follow_settings(build, stops, limits)
            await self.listen(stage.handlers())

    async def check_health(self) -> None:
        if self._failed:
            self._failed.check_health()

    async def __del__(self) -> None:
        await self.drain()
