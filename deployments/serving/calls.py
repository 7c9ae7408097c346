"""Serve calls that behave like local ones: cancelled with their caller, and failing with our errors."""

import asyncio
import contextvars
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from stopline.deployments.messages.errors import NoReplicaError, ReplicaLostError, ServingError
from stopline.deployments.serving.replica_counts import ReplicaCounts

_CHECK_EVERY_S = 5.0


class RemoteMethod:
    """A method of another stage.

    Serve would hold a call for ever while the stage has no replica. This gives up after `patience_s`.
    """

    def __init__(self, handle: DeploymentHandle, name: str, counts: ReplicaCounts, patience_s: float) -> None:
        self._method = handle.options(method_name=name)
        self._stage = handle.deployment_name
        self._counts = counts
        self._patience_s = patience_s

    async def __call__(self, *arguments: Any) -> Any:
        # In the caller's context Serve ties all calls for one outer request together, and in its
        # throughput mode cancels them together.
        response = contextvars.Context().run(self._method.remote, *arguments)
        result = asyncio.ensure_future(self._translate(response))
        try:
            await self._wait(result)
        except BaseException:
            response.cancel()  # or the call would run on without us
            result.cancel()
            result.add_done_callback(lambda _: result.cancelled() or result.exception())
            raise
        return result.result()

    async def _wait(self, result: asyncio.Future[Any]) -> None:
        period_s = min(_CHECK_EVERY_S, self._patience_s)
        waited_s = 0.0
        while not (await asyncio.wait([result], timeout=period_s))[0]:
            waited_s = waited_s + period_s if self._counts.had_none(self._stage, period_s) else 0.0
            if waited_s > self._patience_s:  # the first count may be older than this call
                raise NoReplicaError(f"no {self._stage} replica came up in {self._patience_s:g} s")

    async def _translate(self, response: Any) -> Any:
        try:
            return await response
        except BackPressureError as error:
            raise ServingError("overloaded", f"the {self._stage}'s queue is full") from error
        except DeploymentUnavailableError as error:
            raise NoReplicaError(f"the {self._stage} failed to start; the server's log says why") from error
        except RayTaskError:
            raise  # a fault of ours: refusals come as values
        except RayError as error:  # which one depends on Serve's mode, and on how the replica died
            raise ReplicaLostError(self._stage) from error
