"""The preprocessor on Serve."""

import gc
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray import serve

from stopline.deployments.messages import Failure, Job, ModelInfo, Prompt, Request, Token
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.preprocess.stage import PreprocessStage, load_stage
from stopline.deployments.serving.failed_load import FailedLoad, fail_load

Result = TypeVar("Result")


@serve.deployment
class Preprocessor:
    async def __init__(  # type: ignore[misc]
        self,
        model: ModelConfig,
        info: ModelInfo,
        stops: StopConfig,
        limits: Limits,
        name: str,
        is_alone: bool,
    ) -> None:
        self._stage: PreprocessStage | FailedLoad
        try:
            self._stage = load_stage(model, info, stops, limits)
        except Exception as error:
            self._stage = await fail_load(name, error, is_alone=is_alone)
        gc.freeze()  # or each full collection would stop every call to walk all that was imported

    async def prepare(self, request: Request) -> Job | Failure:
        return await self._run(lambda stage: stage.prepare(request))

    async def tokenize(self, prompt: Prompt) -> list[Token] | Failure:
        return await self._run(lambda stage: stage.tokenize(prompt))

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str | Failure:
        return await self._run(lambda stage: stage.detokenize(token_ids, skip_special_tokens))

    async def is_loaded(self) -> bool:
        return not isinstance(self._stage, FailedLoad)

    async def check_health(self) -> None:
        if isinstance(self._stage, FailedLoad):
            self._stage.check_health()

    async def _run(self, call: Callable[[PreprocessStage], Awaitable[Result]]) -> Result | Failure:
        if isinstance(self._stage, FailedLoad):
            return self._stage.failure
        try:
            return await call(self._stage)
        except ServingError as error:
            return error.failure
