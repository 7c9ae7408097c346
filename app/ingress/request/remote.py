"""The text stages in other processes, and what happens when one of their replicas dies."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stopline.deployments.channel import Pool
from stopline.deployments.messages import Delta, Job, Progress, Prompt, Request, Token
from stopline.deployments.messages.errors import ReplicaLostError
from stopline.deployments.messages.methods import ANSWER, DETOKENIZE, PREPARE, TOKENIZE, Method

logger = logging.getLogger("ray.serve")

# In a row, with no token between them: a request that kills every replica must not go on doing so.
_MAX_ATTEMPTS = 3


class RemotePreprocessor:
    def __init__(self, replicas: Pool) -> None:
        self._replicas = replicas

    async def prepare(self, request: Request) -> Job:
        return await self._call(PREPARE, request)

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        return await self._call(TOKENIZE, prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return await self._call(DETOKENIZE, (token_ids, skip_special_tokens))

    async def _call(self, method: Method, argument: object) -> Any:
        for _ in range(_MAX_ATTEMPTS - 1):
            with suppress(ReplicaLostError):
                return await (await self._replicas.pick()).call(method, argument)
        return await (await self._replicas.pick()).call(method, argument)


class RemotePostprocessor:
    """Moves a stream to another replica if its own dies.

    A postprocessor's state follows from the token ids that it was fed. So the ids that the client has had
    are all that another needs: it feeds them again, silently, and then lets the engine go on from there.
    """

    def __init__(self, replicas: Pool) -> None:
        self._replicas = replicas

    async def answer(
        self,
        job: Job,
        emit: Callable[[Delta], None],
        on_made: Callable[[int], None],
        progress: dict[int, Progress],
    ) -> None:
        def pass_on(row: Delta | int) -> None:
            if isinstance(row, int):
                on_made(row)
                return
            if (delivered := progress.get(row.index)) is None:
                delivered = progress[row.index] = Progress()
            if not delivered.is_finished:  # a beam search starts again, and so repeats its answers
                delivered.add(row)
                emit(row)

        num_failures, num_delivered = 0, 0
        while True:
            try:
                await (await self._replicas.pick()).call(ANSWER, (job, progress), pass_on)
                return
            except ReplicaLostError as error:
                num_before, num_delivered = num_delivered, sum(len(p.token_ids) for p in progress.values())
                num_failures = 1 if num_delivered > num_before else num_failures + 1
                if num_failures == _MAX_ATTEMPTS:
                    raise
                logger.warning("request %s: resuming, since %s", job.id, error)
