"""An ingress replica's way to the manager."""

import asyncio
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError

from stopline.app.control.operations import Operation
from stopline.deployments.messages import Failure
from stopline.deployments.messages.errors import RequestError, ServingError
from stopline.deployments.serving.autoscaling import NAMESPACE
from stopline.deployments.serving.ray_compat import HEAD_NODE_RESOURCE

_LOST = "the actor that makes changes was restarted, and has kept the models that were serving; try again"


class ManagerClient:
    """A `Control`."""

    def __init__(self, build: str, stage: str | None) -> None:
        """`stage` is the ingress's name in the directory, if not its deployment's."""
        context = serve.get_replica_context()
        self._name = f"manager of {context.app_name} {build}"
        self._arguments = context.app_name, build, context.deployment, stage or context.deployment

    async def apply(self, args: Mapping[str, Any], *, is_dry_run: bool) -> Operation:
        operation: Operation = await self._call("apply", args, is_dry_run)
        return operation

    async def take_user_config(self, config: Mapping[str, Any]) -> None:
        await self._call("take_user_config", config)

    async def watch(self, operation_id: str | None = None, num_seen: int | None = None) -> Operation | None:
        operation: Operation | None = await self._call("watch", operation_id, num_seen, may_start=False)
        return operation

    async def load(self, name: str) -> None:
        await self._finish(await self._call("load", name))

    async def unload(self, name: str) -> None:
        await self._finish(await self._call("unload", name))

    async def _finish(self, operation: Operation | None) -> None:
        while operation and operation.state == "running":
            operation = await self.watch(operation.id, len(operation.steps))
        if operation is None:
            raise ServingError("unavailable", _LOST)
        if operation.error:
            raise RequestError(operation.error)

    async def _call(self, method: str, *arguments: Any, may_start: bool = True) -> Any:
        try:
            actor = await asyncio.to_thread(self._start if may_start else self._find)
            result = actor and await getattr(actor, method).remote(*arguments)
        except RayError as error:
            raise ServingError("unavailable", _LOST) from error
        if isinstance(result, Failure):
            raise ServingError.from_failure(result)
        return result

    def _find(self) -> Any:
        try:
            return ray.get_actor(self._name, NAMESPACE)
        except ValueError:
            return None

    def _start(self) -> Any:
        from stopline.app.control.manager import Manager  # with every stage's code, which few replicas need

        return Manager.options(  # type: ignore[attr-defined]
            name=self._name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            max_restarts=-1,
            num_cpus=0,
            resources={HEAD_NODE_RESOURCE: 0.001},
        ).remote(*self._arguments)
