"""Serve calls that behave like local ones: cancelled with their caller, and failing with our errors."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from typing import Any

from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from deployments.errors import ReplicaLostError, ServingError


class Stub:
    """Stands for another stage: `await stub.method(*arguments)`."""

    def __init__(self, handle: DeploymentHandle, stage: str) -> None:
        self._handle = handle
        self._stage = stage

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        method = self._handle.options(method_name=name)

        def call(*arguments: Any) -> Awaitable[Any]:
            return self._call(method, arguments)

        setattr(self, name, call)
        return call

    async def _call(self, method: DeploymentHandle, arguments: tuple[Any, ...]) -> Any:
        # In the caller's context Serve ties all calls for one outer request together, and in its
        # throughput mode cancels them together.
        response = contextvars.Context().run(method.remote, *arguments)
        try:
            # Serve replaces a cancellation that reaches its response with an error of its own.
            return await asyncio.shield(_result(response))
        except asyncio.CancelledError:
            response.cancel()  # or the call would run on without us
            raise
        except RayActorError as error:
            raise ReplicaLostError(self._stage) from error
        except BackPressureError as error:
            raise ServingError("overloaded", f"the {self._stage}'s queue is full") from error
        except DeploymentUnavailableError as error:
            raise ServingError("overloaded", f"the {self._stage} has failed to start") from error
        except RayError as error:
            if isinstance(error, RayTaskError):
                raise
            raise ReplicaLostError(self._stage) from error


async def _result(response: Any) -> Any:
    return await response
