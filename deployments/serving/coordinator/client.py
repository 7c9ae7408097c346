"""Finds an application's coordinator, or starts one."""

import asyncio
from functools import cache
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from stopline.deployments.messages.errors import ServingError
from stopline.deployments.serving.autoscaling import NAMESPACE, name_coordinator
from stopline.deployments.serving.coordinator.actor import Coordinator
from stopline.deployments.serving.ray_compat import HEAD_NODE_RESOURCE

_ANSWER_WAIT_S = 8.0  # longer than any long poll, and within Prometheus's own 10 s
_MAX_OPEN_CALLS = 100_000  # each replica holds up to three long polls, and Ray's default is 1,000


class CoordinatorClient:
    """For any event loop."""

    def __init__(self, application: str, *, may_start: bool = False) -> None:
        self._name = name_coordinator(application)
        self._may_start = may_start
        self._actor: Any = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises `ServingError` while the actor is away."""
        try:
            actor = self._actor = self._actor or await asyncio.to_thread(self._find)
            return await asyncio.wait_for(getattr(actor, method).remote(*arguments), _ANSWER_WAIT_S)
        except (RayError, asyncio.TimeoutError, LookupError) as error:
            self._actor = None
            message = f"the server's coordinator did not answer ({type(error).__name__})"
            raise ServingError("unavailable", message) from error

    def _find(self) -> Any:
        if not self._may_start:
            try:
                return ray.get_actor(self._name, NAMESPACE)
            except ValueError:
                raise LookupError(self._name) from None
        return Coordinator.options(  # type: ignore[attr-defined]
            name=self._name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            max_concurrency=_MAX_OPEN_CALLS,
            resources={HEAD_NODE_RESOURCE: 0.001},  # which no autoscaler takes away
        ).remote()


@cache
def own_coordinator() -> CoordinatorClient:
    """In a replica."""
    return CoordinatorClient(serve.get_replica_context().app_name, may_start=True)


async def call_coordinator(method: str, *arguments: Any) -> Any:
    return await own_coordinator().call(method, *arguments)
