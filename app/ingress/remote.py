"""The text stages in other processes, and what happens when one of their replicas dies."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from stopline.deployments.channel import Inbox
from stopline.deployments.messages import Delta, Done, Failure, Job, Progress, Prompt, Request, Route, Token
from stopline.deployments.messages.errors import ReplicaLostError, ServingError

logger = logging.getLogger("ray.serve")

CallPostprocessor = Callable[[Job, Route, dict[int, Progress]], Awaitable[Done | Failure]]

# In a row, with no token between them: a request that kills every replica must not go on doing so.
_MAX_ATTEMPTS = 3


class RemotePreprocessor:
    def __init__(self, find_method: Callable[[str], Callable[..., Awaitable[Any]]]) -> None:
        self._methods = {name: find_method(name) for name in ("prepare", "tokenize", "detokenize")}

    async def prepare(self, request: Request) -> Job:
        return await self._call("prepare", request)

    async def tokenize(self, prompt: Prompt) -> list[Token]:
        return await self._call("tokenize", prompt)

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return await self._call("detokenize", token_ids, skip_special_tokens)

    async def _call(self, name: str, *arguments: Any) -> Any:
        for attempts_left in reversed(range(_MAX_ATTEMPTS)):
            try:
                result = await self._methods[name](*arguments)
                break
            except ReplicaLostError:
                if not attempts_left:
                    raise
        if isinstance(result, Failure):
            raise ServingError.from_failure(result)
        return result


class RemotePostprocessor:
    """Moves a stream to another replica if its own dies.

    A postprocessor's state follows from the token ids that it was fed. So the ids that the client has had
    are all that another needs: it feeds them again, silently, and then lets the engine go on from there.
    """

    def __init__(self, call: CallPostprocessor, host: str) -> None:
        self._call = call
        self._inbox: Inbox[Delta | int] = Inbox(Delta | int, host, "Postprocessor")

    async def answer(self, job: Job, emit: Callable[[Delta], None], on_made: Callable[[int], None]) -> None:
        progress: dict[int, Progress] = {}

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
            so_far = {index: delivered.copy() for index, delivered in progress.items()}
            try:
                with self._inbox.subscribe(pass_on) as subscription:
                    return await subscription.follow(self._call(job, subscription.route, so_far))
            except ReplicaLostError as error:
                num_before, num_delivered = num_delivered, sum(len(p.token_ids) for p in progress.values())
                num_failures = 1 if num_delivered > num_before else num_failures + 1
                if num_failures == _MAX_ATTEMPTS:
                    raise
                logger.warning("request %s: resuming, since %s", job.id, error)

    def close(self) -> None:
        self._inbox.close()
