"""Charges tokens as the stages work on them, so that neither a burst nor a hang-up escapes."""

from collections.abc import Callable
from typing import Any, Protocol

from stopline.app.ingress.pipeline import Preprocessor
from stopline.app.ingress.tenants import Ledger
from stopline.deployments.messages import Delta, Failure, Job, Request
from stopline.deployments.messages.pooling import PoolingJob, PoolingRequest, count_prompt_tokens


class CountingPostprocessor(Protocol):
    async def answer(
        self, job: Job, emit: Callable[[Delta], None], on_made: Callable[[int], None]
    ) -> list[Delta]:
        """Tells `on_made` how many tokens the engine has made so far, while that is more than was emitted."""


class BilledPreprocessor:
    """Charges a prompt as soon as its size is known."""

    def __init__(self, preprocessor: Preprocessor, ledger: Ledger, model_name: str) -> None:
        self._preprocessor = preprocessor
        self._ledger = ledger
        self._model = model_name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._preprocessor, name)

    async def prepare(self, request: Request | PoolingRequest) -> Job | PoolingJob | Failure:
        job = await self._preprocessor.prepare(request)
        if not isinstance(job, Failure):
            self._ledger.bill_prompt(request.queue_key, self._model, count_prompt_tokens(job))
        return job


class BilledPostprocessor:
    """Charges an answer as it is made, whether or not its client ever gets it."""

    def __init__(self, postprocessor: CountingPostprocessor, ledger: Ledger, model_name: str) -> None:
        self._postprocessor = postprocessor
        self._ledger = ledger
        self._model = model_name

    async def answer(self, job: Job, emit: Callable[[Delta], None]) -> list[Delta]:
        num_charged = num_emitted = 0

        def charge_up_to(total: int) -> None:
            nonlocal num_charged
            if total > num_charged:
                self._ledger.charge(job.tenant, total - num_charged)
                num_charged = total

        def pass_on(delta: Delta) -> None:
            nonlocal num_emitted
            num_emitted += len(delta.token_ids)
            charge_up_to(num_emitted)
            emit(delta)

        try:
            answers = await self._postprocessor.answer(job, pass_on, charge_up_to)
            charge_up_to(sum(len(answer.token_ids) for answer in answers))
            return answers
        finally:
            self._ledger.count(job.tenant, self._model, completion=num_charged)
