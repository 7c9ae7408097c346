"""The preprocessor on Serve."""

from ray import serve

from stopline.deployments.messages import Failure, Job, ModelInfo, Prompt, Request, Token
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages.pooling import PoolingJob, PoolingRequest
from stopline.deployments.model.files.pin import reading_pinned
from stopline.deployments.preprocess.stage import PreprocessStage, make_preparer
from stopline.deployments.serving.joining import stay_out_if_changed
from stopline.deployments.serving.unloaded import Unloaded


@serve.deployment
class Preprocessor:
    async def __init__(  # type: ignore[misc]
        self,
        model: ModelConfig,
        info: ModelInfo,
        stops: StopConfig,
        limits: Limits,
        name: str = "",
        is_alone: bool = True,
    ) -> None:
        self._stage: PreprocessStage | Unloaded
        try:
            with reading_pinned(info):
                self._stage = PreprocessStage(make_preparer(model, info, stops, limits))
        except Exception as error:
            await stay_out_if_changed(name, error)
            if is_alone:
                raise
            self._stage = Unloaded(name, error)

    async def prepare(self, request: Request | PoolingRequest) -> Job | PoolingJob | Failure:
        return await self._stage.prepare(request)

    async def tokenize(self, prompt: Prompt) -> list[Token] | Failure:
        return await self._stage.tokenize(prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str | Failure:
        return await self._stage.detokenize(token_ids, skip_special_tokens)

    async def is_loaded(self) -> bool:
        return not isinstance(self._stage, Unloaded)

    async def check_health(self) -> None:
        if isinstance(self._stage, Unloaded) and self._stage.broken_by:
            raise RuntimeError(self._stage.broken_by)
