"""The preprocessor's logic: runs the preparer where a costly request cannot hold up the others."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from stopline.deployments.messages import (
    ChatPrompt,
    Failure,
    Job,
    ModelInfo,
    Prompt,
    QueueKey,
    Request,
    Token,
)
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.pooling import PoolingJob, PoolingRequest, count_prompt_tokens
from stopline.deployments.preprocess.pooling import PoolingPreparer
from stopline.deployments.preprocess.preparer import Preparer
from stopline.deployments.preprocess.workers.threads import Lane

logger = logging.getLogger("ray.serve")

Result = TypeVar("Result")

_CONVERSION = QueueKey(tenant="/tokenize")  # all such calls share the pool as one more tenant


def make_preparer(
    model: ModelConfig, info: ModelInfo, stops: StopConfig, limits: Limits
) -> Preparer | PoolingPreparer:
    if info.task == "generate":
        return Preparer(model, info, stops, limits)
    return PoolingPreparer(model, info, limits)


class PreprocessStage:
    def __init__(self, preparer: Preparer | PoolingPreparer) -> None:
        self._preparer = preparer
        # Images wait for their hosts and for a decoder, and text must not wait behind them.
        self._text_lane, self._image_lane = Lane("prepare"), Lane("images")

    async def prepare(self, request: Request | PoolingRequest) -> Job | PoolingJob | Failure:
        job: Job | PoolingJob | Failure
        lane = self._lane(*request.prompts) if isinstance(request, Request) else self._text_lane
        job = await _run(lane, request.queue_key, self._preparer.prepare, request)
        if isinstance(job, Failure):
            logger.info("request %s: refused", request.id)
        else:
            logger.info("request %s: %d prompt tokens", job.id, count_prompt_tokens(job))
        return job

    async def tokenize(self, prompt: Prompt) -> list[Token] | Failure:
        return await _run(self._lane(prompt), _CONVERSION, self._preparer.tokenize, prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str | Failure:
        return await _run(
            self._text_lane, _CONVERSION, self._preparer.detokenize, token_ids, skip_special_tokens
        )

    def _lane(self, *prompts: Prompt) -> Lane:
        has_images = any(isinstance(each, ChatPrompt) and each.images for each in prompts)
        return self._image_lane if has_images else self._text_lane


async def _run(
    lane: Lane, queue_key: QueueKey, work: Callable[..., Result], *arguments: Any
) -> Result | Failure:
    try:
        return await lane.run(queue_key, work, *arguments)
    except ServingError as error:
        return error.failure
