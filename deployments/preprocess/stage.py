"""The preprocessor's logic: runs the preparer where a costly request cannot hold up the others."""

from stopline.deployments.channel import Handler, IncomingCall
from stopline.deployments.messages import ChatPrompt, Job, ModelInfo, Prompt, QueueKey, Request, Token
from stopline.deployments.messages.config import Limits, ModelConfig, StopConfig
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.messages.methods import DETOKENIZE, PREPARE, TOKENIZE, Method
from stopline.deployments.messages.parts import restore_images
from stopline.deployments.model.files.pin import reading_pinned
from stopline.deployments.observability import trail
from stopline.deployments.preprocess.pooling import PoolingPreparer
from stopline.deployments.preprocess.preparer import Preparer
from stopline.deployments.preprocess.quick import is_quick
from stopline.deployments.preprocess.workers.threads import FairThreadPool

_CONVERSION = QueueKey(tenant="/tokenize")  # all such calls share the pool as one more tenant


def load_stage(model: ModelConfig, info: ModelInfo, stops: StopConfig, limits: Limits) -> "PreprocessStage":
    with reading_pinned(info):
        if info.task == "generate":
            return PreprocessStage(Preparer(model, info, stops, limits))
        return PreprocessStage(PoolingPreparer(model, info, limits))


class PreprocessStage:
    """Every method raises `ServingError`."""

    def __init__(self, preparer: Preparer | PoolingPreparer) -> None:
        self._preparer = preparer
        # Images wait for their hosts and for a decoder, and text must not wait behind them.
        self._text_threads, self._image_threads = FairThreadPool("prepare"), FairThreadPool("images")

    async def prepare(self, request: Request) -> Job:
        try:
            if is_quick(request):
                job = self._preparer.prepare(request)
            else:
                threads = self._choose_threads(*request.prompts)
                job = await threads.run(request.queue_key, self._preparer.prepare, request)
        except ServingError:
            trail.note(request.id, "refused")
            raise
        trail.note(job.id, f"{job.num_prompt_tokens} prompt tokens")
        return job

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        return await self._choose_threads(prompt).run(_CONVERSION, self._preparer.tokenize, prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return await self._text_threads.run(
            _CONVERSION, self._preparer.detokenize, token_ids, skip_special_tokens
        )

    def handlers(self) -> dict[Method, Handler]:
        """For callers in other processes."""

        async def prepare(request: Request, _: IncomingCall) -> Job:
            for prompt in request.prompts:
                restore_images(prompt)
            return await self.prepare(request)

        async def tokenize(prompt: Prompt, _: IncomingCall) -> list[Token]:
            restore_images(prompt)
            return await self.tokenize(prompt)

        return {PREPARE: prepare, TOKENIZE: tokenize, DETOKENIZE: lambda asked, _: self.detokenize(*asked)}

    def _choose_threads(self, *prompts: Prompt) -> FairThreadPool:
        has_images = any(isinstance(each, ChatPrompt) and each.images for each in prompts)
        return self._image_threads if has_images else self._text_threads
