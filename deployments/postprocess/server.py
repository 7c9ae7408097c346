"""A postprocessor for callers in other processes. The ingress's `RemotePostprocessor` is the other end."""

import asyncio

from stopline.deployments.channel import Outbox
from stopline.deployments.messages import Done, Failure, Job, Progress, Route
from stopline.deployments.messages.errors import ServingError
from stopline.deployments.postprocess.stage import PostprocessStage


class PostprocessServer:
    def __init__(self, stage: PostprocessStage) -> None:
        self._stage = stage
        self._outbox = Outbox()

    async def answer(self, job: Job, route: Route, progress: dict[int, Progress]) -> Done | Failure:
        """Sends the deltas to `route`, and ends if that inbox goes."""
        is_abandoned = False

        def abandon() -> None:
            nonlocal is_abandoned
            if not is_abandoned:
                is_abandoned = True
                running.cancel()

        with self._outbox.open(route, abandon) as sender:
            running = asyncio.create_task(self._stage.answer(job, sender.send, sender.send, progress))
            try:
                await running
            except ServingError as error:
                return error.failure
            except asyncio.CancelledError:
                if is_abandoned:
                    return Failure("unavailable", "the postprocessor lost its client")
                raise
            return Done(sender.num_rows)

    def close(self) -> None:
        self._outbox.close()
