"""Reaches a postprocessor in another process, and moves a stream to a new one if that dies.

A postprocessor's state follows from the token ids that it was fed. So the ids that the client has had are
all that another needs: it feeds them again, silently, and then lets the engine go on from there.
"""

import logging
from collections.abc import Awaitable, Callable

from stopline.deployments.channel import Inbox
from stopline.deployments.messages import Delta, Done, Failure, Job, Progress, Route
from stopline.deployments.messages.errors import ReplicaLostError

logger = logging.getLogger("ray.serve")

CallPostprocessor = Callable[[Job, Route, dict[int, Progress]], Awaitable[Done | Failure]]

# In a row, with no token between them: a request that kills every replica must not go on doing so.
MAX_ATTEMPTS = 3


class Relay:
    def __init__(self, call: CallPostprocessor, host: str) -> None:
        self._call = call
        self._inbox: Inbox[Delta | int] = Inbox(
            Delta | int, host, "Postprocessor"
        )  # an int counts the tokens made

    async def answer(
        self, job: Job, emit: Callable[[Delta], None], on_made: Callable[[int], None] = lambda _: None
    ) -> list[Delta]:
        progress: dict[int, Progress] = {}

        def pass_on(delta: Delta | int) -> None:
            if isinstance(delta, int):
                on_made(delta)
                return
            if (delivered := progress.get(delta.index)) is None:
                delivered = progress[delta.index] = Progress()
            if not delivered.is_finished:  # a beam search starts again, and so repeats its answers
                delivered.add(delta)
                emit(delta)

        async def attempt() -> list[Delta]:
            so_far = {index: delivered.copy() for index, delivered in progress.items()}
            with self._inbox.subscribe(pass_on) as subscription:
                return (await subscription.follow(self._call(job, subscription.route, so_far))).answers

        num_failures, num_delivered = 0, 0
        while True:
            try:
                return await attempt()
            except ReplicaLostError as error:
                num_before, num_delivered = num_delivered, sum(len(p.token_ids) for p in progress.values())
                num_failures = 1 if num_delivered > num_before else num_failures + 1
                if num_failures == MAX_ATTEMPTS:
                    raise
                logger.warning("request %s: resuming, since %s", job.id, error)

    def close(self) -> None:
        self._inbox.close()
